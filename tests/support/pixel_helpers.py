"""Renderers and strips as latent_gpt2.py builds them from flags."""

import string

import pytest
from PIL import ImageFont

import latent_gpt2 as pixels

ALPHABET = string.ascii_letters.replace("I", "") + string.digits + ".,;:!?()"  # in Pillow's font, I is drawn as l is


def settled(**flags):
    """A Config with its defaults filled in. Unless a head is named, pixels are grey."""
    cfg = pixels.Config(**{"head": "plain"} | flags)
    pixels.adopt_saved_model(cfg)
    return cfg


def renderer(**flags):
    return pixels.build_renderer(settled(**flags), pixels.Saved())


def strips(path, **flags):
    cfg = settled(**{"train_data": [str(path)], "cache_dir": str(path.parent / "cache")} | flags)
    return pixels.load_splits(cfg, pixels.build_renderer(cfg, pixels.Saved()))[0]


def installed(name):
    try:
        return ImageFont.truetype(name).path
    except OSError:
        pytest.skip(f"{name} is not installed")
