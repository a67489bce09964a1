"""Whole glyphs, the reader of proportional text, and the pixels that released runs and models keep."""

import json
import random
import runpy
import shutil
import sys
import unicodedata

import numpy as np
import pytest
import torch
from launcher import Ranks, metrics
from PIL import features
from pixel_helpers import ALPHABET, installed, renderer, strips
from tiny import Job

import latent_gpt2 as pixels

SCRIPTS = {
    "German": ALPHABET + "ÄÖÜäöüß",  # without I, which in binary pixels is l
    "Russian": "".join(map(chr, range(ord("А"), ord("я") + 1))) + "Ёё",
    "Vietnamese": "".join(map(chr, range(ord("Ạ"), ord("ỹ") + 1))) + "AÀÁÂÃĂEÈÉÊIÌÍĨOÒÓÔÕƠUÙÚŨƯYÝĐaàáâãăeèéêoôơuưđ",
}


def dejavu(**flags):
    return renderer(font_file=installed("DejaVuSans.ttf"), **flags)


def random_text(alphabet, length=600):
    words = "".join(random.Random(0).choices(alphabet + " " * (len(alphabet) // 5), k=length)).split()
    return " ".join(words[:9]) + "\n" + " ".join(words[9:])


@pytest.mark.parametrize("flags", [{}, {"binary": True}, {"patch_width": 5}])
def test_the_reader_inverts_a_proportional_font(flags):
    drawing, text = renderer(**flags), random_text(ALPHABET)
    assert pixels.Reader(drawing, ALPHABET).read(drawing.patches(text) / 255) == text


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("binary", [False, True])
def test_every_letter_keeps_its_marks_and_is_read(script, binary):
    drawing, text = dejavu(binary=binary), SCRIPTS[script] + " " + random_text(SCRIPTS[script])
    assert pixels.Reader(drawing, SCRIPTS[script]).read(drawing.patches(text) / 255) == text


def test_the_reader_forgives_a_speck_and_never_guesses():
    drawing = renderer(binary=True)
    reader, strip = pixels.Reader(drawing, ALPHABET), drawing.patches("the wide brown fox") / 255
    start, end = len(drawing.draw("the wide ")), len(drawing.draw("the wide b"))
    strip.flat[start] = 1
    assert reader.read(strip) == "the wide brown fox"
    strip.flat[start:end] *= 0.5
    read = reader.read(strip)
    assert read.startswith("the wide") and read.endswith("rown fox") and set(read[8:-8]) <= {" ", pixels.UNREADABLE}
    assert pixels.UNREADABLE in read
    for mush in (np.random.default_rng(0).random(strip.shape).round(), np.tile(strip.mean(axis=0), (8, 1))):
        assert set(reader.read(mush)) <= {" ", pixels.UNREADABLE}


def test_a_glyph_that_the_strips_edge_cuts_is_left_out():
    drawing, text = renderer(binary=True), "Wombats mow meadows and hum Bach when women wander home"
    reader, columns = pixels.Reader(drawing, ALPHABET), drawing.patches(text).reshape(-1, 24) / 255
    for start in range(24):
        read = reader.read(columns[start : start + 384].reshape(-1, 576), cut_start=True, cut_end=True)
        assert read in text and len(read) > 25


def test_a_script_that_is_drawn_by_words_has_no_reader():
    assert pixels.build_reader(renderer(), " الميونرتب") is None
    assert pixels.build_reader(renderer(), ALPHABET + "الميونرتب")


@pytest.mark.parametrize(
    "cluster",
    ["ที่", "น้ำ", "ນ້ຳ", "कि", "क्षि", "क्\u200dष", "ខ្មែ", "မြို့", "بِّ", "שָׁ", "ᄒᆞᆫ", "а\u0483", "x\u20d7", "𑀓𑀸"]
    + ["e" + "\u0301" * 9, "ก\u0303", "👩🏽\u200d💻"],
    ids=ascii,
)
def test_no_cut_falls_inside_a_cluster(cluster):
    drawing = renderer()
    for offset in range(len(cluster)):  # wherever the 80th character falls
        text = "ก" * offset + cluster * 100
        units = list(drawing.units(text))
        cuts = np.cumsum([len(unit) for unit in units])
        assert "".join(units) == text and all(cut == offset or (cut - offset) % len(cluster) == 0 for cut in cuts)
        assert max(map(len, units)) < 80 + len(cluster)


def test_strips_of_a_script_without_spaces_join_into_the_whole_text(tmp_path):
    if not features.check("raqm"):
        pytest.skip("Pillow has no Raqm")
    text = "".join(random.Random(0).choices(["ที่", "น้ำ", "ก", "เรื่", "อ", "ง"], k=2000))
    (tmp_path / "a.txt").write_text(text, "utf-8")
    data = strips(tmp_path / "a.txt", font_file=installed("NotoSansThai-Regular.ttf"), max_seq_length=50)
    drawn, is_text = data.draw(range(len(data)))
    assert np.array_equal(drawn[is_text], data.renderer.patches(text + "\n")[: is_text.sum()])
    assert not any(unicodedata.category(unit[0]) == "Mn" for unit in data.renderer.units(text))


def test_a_variation_selector_is_not_drawn(tmp_path):
    drawing = dejavu()
    assert drawing.draw("❤\ufe0f") == drawing.draw("❤")
    (tmp_path / "a.txt").write_text("a ❤\ufe0f " * 9, "utf-8")
    data = strips(tmp_path / "a.txt", font_file=installed("DejaVuSans.ttf"))
    assert set(data.alphabet) == set("a ❤")


def test_pixars_geometry_runs(assets, tmp_path):
    (tmp_path / "a.txt").write_text("to \u043ene " * 20, "utf-8")
    job = Job("pixels", assets, valid=False)
    data = ["--train_data", tmp_path / "a.txt", "--font_file", installed("DejaVuSans.ttf")]
    job.run(tmp_path / "run", "--dpi 80 --pixels_per_patch 8 --head columns --max_steps 1", *data)
    assert len(metrics(tmp_path / "run")) == 1


def test_each_character_gets_a_template(assets, tmp_path):
    """By default, though there are more than 256."""
    rare = "".join(c for c in map(chr, range(0x100, 0x250)) if c.isalpha())
    frequent = "".join(random.Random(0).choices("abcdefgh", k=300))
    (tmp_path / "train.txt").write_text(frequent + rare, "utf-8")
    (tmp_path / "valid.txt").write_text(frequent[:99] + rare[-1], "utf-8")
    data = ["--train_data", tmp_path / "train.txt", "--valid_data", tmp_path / "valid.txt"]
    flags = ["--monospace --head mixture --max_steps 0", "--font_file", installed("DejaVuSans.ttf")]
    needed = 8 + len(rare) + 2  # with the separator and the spare
    Job("pixels", assets).run(tmp_path / "run", *flags, *data)
    assert pixels.read_saved(tmp_path / "run/final").flags["templates"] == needed
    (scores,) = metrics(tmp_path / "run", "legibility")
    assert scores["bits_per_char"] < np.log2(needed) + 0.75


@pytest.mark.parametrize("flags", [(False, False), (True, False), (True, True)])
def test_without_whole_glyphs_it_draws_as_the_first_release(flags, releases, monkeypatch):
    monkeypatch.delitem(sys.modules, "common")
    monkeypatch.syspath_prepend(releases[1])
    old = runpy.run_path(f"{releases[1]}/latent_gpt2.py")["Renderer"]
    arguments, text = (dejavu().font_bytes, 20, 24, 16, *flags), "ÄЁẤ gjy|Ǻ e\u0301 ❤\ufe0f\nمرحبا"
    assert np.array_equal(pixels.Renderer(*arguments, False).patches(text), old(*arguments).patches(text))
    assert not np.array_equal(pixels.Renderer(*arguments, True).patches("Ä"), old(*arguments).patches("Ä"))


def test_released_runs_and_models_keep_their_pixels_and_export_without_their_data(releases, assets, tmp_path):
    job, run, data = Job("pixels", assets, valid=False), tmp_path / "run", tmp_path / "a.txt"
    data.write_text("the Ẩm und Öl " * 30, "utf-8")
    flags = ["--font_file", installed("DejaVuSans.ttf"), "--train_data", data, "--cache_dir", tmp_path / "cache"]
    job.run(run, "--max_steps 1", *flags, root=releases[1])
    old = shutil.copytree(run / "final", tmp_path / "old")
    released = pixels.read_saved(str(old))
    job.start(run, "--resume --optim muon", *flags).refuses("--optim")
    job.run(tmp_path / "next", "--max_steps 0 --backbone_path", old, *flags)
    job.run(tmp_path / "new", "--max_steps 0", *flags)
    assert not pixels.read_saved(str(tmp_path / "new/final")).glyphs["Ẩ"].equal(released.glyphs["Ẩ"])

    data.unlink()
    job.run(run, "--resume --max_steps 0", *flags)
    assert json.loads((run / "final/pixels.json").read_text())["format"] > 1
    torch.testing.assert_close(pixels.read_saved(str(run / "final")).glyphs, released.glyphs, rtol=0, atol=0)

    def picture(model, **options):
        argv = ["--backbone_path", model, "--prompt", "Ẳ Ẩ Ổ", "--new_patches", 2, "--output_dir", tmp_path]
        Ranks(job.script, argv, **options).succeeds()  # two of these letters are outside the saved alphabet
        return (tmp_path / "continuation.png").read_bytes()

    expected = picture(old, root=releases[1])
    assert [picture(model) for model in (old, run / "final", tmp_path / "next/final")] == [expected] * 3


def test_a_run_exports_its_own_alphabet_after_its_data_is_gone(assets, tmp_path):
    job, run, data = Job("pixels", assets), tmp_path / "run", tmp_path / "a.txt"
    data.write_text("XYZ " * 40)
    job.run(run, "--max_steps 1 --train_data", data)
    shutil.rmtree(run / "final")
    shutil.rmtree(run / "best")
    data.unlink()
    export = job.run(run, "--resume --max_steps 0 --train_data", data)
    assert "--train_data is gone" in export.out and not export.err
    assert set(pixels.read_saved(str(run / "final")).alphabet) == set("XYZ ")


@pytest.mark.parametrize("flags", ["", "--binary"])
def test_an_untrained_plain_head_is_not_legible(flags, assets, tmp_path):
    Job("pixels", assets).run(tmp_path, f"--head plain --max_steps 0 --new_patches 12 {flags}")
    assert metrics(tmp_path, "legibility")[0]["legibility"] < 0.05
