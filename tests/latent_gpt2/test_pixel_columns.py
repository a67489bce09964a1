"""The column head, the defaults that suit it, a change of head, Muon, and the LAMBADA script."""

import json
import math

import pytest
import tiny
import torch
import transformers as hf
from launcher import Ranks, checkpoint, gradient, metrics
from pixel_helpers import renderer
from tiny import Job

import latent_gpt2 as pixels

TEXT = "the quick brown fox jumps "


def column_model(height, patch_width):
    """With weights large enough that every input matters."""
    torch.manual_seed(0)
    backbone = hf.GPT2Model(hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=1, bos_token_id=0, eos_token_id=0))
    model = pixels.LatentGPT2(backbone, pixels.ColumnHead(16, height, patch_width))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return model.double().eval().requires_grad_(False)


def noise(*shape):
    return torch.randint(2, shape).double()


def next_patch_probabilities(model, prompt):
    """Of every possible patch. The first pixel is the highest bit of a patch's number."""
    size = prompt.shape[-1]
    every_patch = torch.cartesian_prod(*[torch.tensor([0.0, 1.0]).double()] * size)
    strips = torch.cat([prompt.expand(len(every_patch), -1, -1), every_patch[:, None]], dim=1)
    return (-size * model(strips)[:, -1]).exp()


@pytest.mark.parametrize(("height", "patch_width"), [(3, 3), (2, 5), (10, 1)])
def test_the_probabilities_of_all_patches_sum_to_one(height, patch_width):
    model = column_model(height, patch_width)
    probabilities = next_patch_probabilities(model, noise(1, 2, height * patch_width))
    assert probabilities.sum().item() == pytest.approx(1, abs=1e-9) and probabilities.max() > 3 * probabilities.min()


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_patches_are_written_as_often_as_they_are_scored(temperature):
    model = column_model(*((2, 2) if temperature == 1 else (4, 1)))  # one byte, so that a temperature is a power
    prompt = noise(1, 3, 4)
    expected = next_patch_probabilities(model, prompt) ** (1 / temperature)
    written = model.generate(prompt.expand(8000, -1, -1), 1, temperature)[:, 0]
    numbers = (written @ torch.tensor([8.0, 4, 2, 1]).double()).long()
    assert numbers.bincount(minlength=16) / 8000 == pytest.approx(expected / expected.sum(), abs=0.02)


def scored_logits(model, strip):
    """(T - 1, W, bytes, 256): what the loss gives each byte, where all bytes are whole."""
    seen = []
    hooks = [layer.register_forward_hook(lambda _, __, out: seen.append(out[0])) for layer in model.head.outputs]
    model(strip)
    for hook in hooks:
        hook.remove()
    return torch.stack(seen, dim=2)


def test_a_byte_sees_the_pixels_before_it_and_no_others():
    model, strip = column_model(24, 2), noise(1, 3, 48)
    before = scored_logits(model, strip).flatten(0, 2)
    for byte in range(len(before)):
        changed = strip.clone()
        changed.view(-1)[48 + 8 * byte : 56 + 8 * byte].sub_(1).abs_()
        differs = (scored_logits(model, changed).flatten(0, 2) != before).any(dim=1)
        assert not differs[: byte + 1].any() and differs[byte + 1 :].all()


@pytest.mark.parametrize("patch_width", [3, 20])
def test_writing_with_the_cache_takes_the_bytes_that_scoring_finds_likeliest(patch_width):
    model = column_model(16, patch_width)
    prompt = noise(1, 4, 16 * patch_width)
    written = model.generate(prompt, 6, temperature=0)
    likeliest = scored_logits(model, torch.cat([prompt, written], dim=1))[3:].argmax(dim=-1)
    values = written.view(6, patch_width, 2, 8) @ 2 ** torch.arange(8.0).double()
    assert values.equal(likeliest.double()) and len(values.unique()) > 3


def test_the_state_of_the_gpt2_reaches_where_the_window_does_not():
    model, strip = column_model(4, 4), noise(1, 6, 16)
    changed = torch.cat([1 - strip[:, :1], strip[:, 1:]], dim=1)
    assert model(strip)[0, -1] != model(changed)[0, -1]


@pytest.fixture(scope="module")
def trained(assets, tmp_path_factory):
    """A run that has learned one sentence, with the default head, optimiser and learning rate.

    Its font is proportional, and its columns are a byte and a half.
    """
    folder = tmp_path_factory.mktemp("columns")
    (folder / "a.txt").write_text(TEXT * 60)
    flags = "--from_scratch --config_overrides n_layer=1,n_embd=64 --max_steps 220 --batch_size 2 --precision fp32"
    flags += " --max_seq_length 24 --pixels_per_patch 12 --dpi 90 --new_patches 12 --max_valid_samples 5"
    paths = ["--train_data", folder / "a.txt", "--valid_data", folder / "a.txt", "--cache_dir", assets / "cache"]
    Ranks(
        "latent_gpt2.py", [*flags.split(), *paths, "--backbone_path", assets / "gpt2", "--output_dir", folder]
    ).succeeds()
    return folder


def test_the_defaults_write_what_was_learned_and_score_it_on_the_way(trained, tmp_path):
    first, on_the_way, last = metrics(trained, "legibility")
    assert 0 < on_the_way["step"] < last["step"]
    assert first["legibility"] < 0.05 and last["legibility"] > 0.9 and last["real_words"] > 0.8
    drawing = renderer(pixels_per_patch=12, dpi=90)
    pixels_per_char = len(drawing.draw(TEXT)) / len(TEXT)
    assert last["bits_per_char"] == pytest.approx(last["valid_loss"] * pixels_per_char / math.log(2), rel=0.01)
    flags = ["--backbone_path", trained / "final", "--output_dir", tmp_path, "--temperature=0", "--prompt=the quick "]
    assert Ranks("latent_gpt2.py", flags).succeeds().out.startswith("the quick brown fox jumps the")
    assert {path.name for path in tmp_path.iterdir()} == {"continuation.png", "parts.png"}  # it is no run
    Ranks("latent_gpt2.py", [*flags, "--head", "plain"]).refuses("--head", "saved model")


@pytest.mark.parametrize(
    ("flags", "width", "expected"),
    [
        ({}, 96, ("columns", "muon", 0.01)),
        ({"head": "columns"}, 256, ("columns", "muon", 1 / 256)),
        ({"stage": 1}, 768, ("columns", "muon", 1 / 256)),
        ({}, 768, ("columns", "muon", 1 / 256)),
        ({"optim": "AdamW", "lr": 1.5e-4}, 768, ("columns", "AdamW", 1.5e-4)),
        ({"lr": 0.0}, 96, ("columns", "muon", 0)),
        ({"head": "plain"}, 96, ("plain", "AdamW", 1.5e-4)),
        ({"stage": 0}, 96, ("plain", "AdamW", 1.5e-4)),
    ],
)
def test_the_optimiser_and_learning_rate_suit_the_head(flags, width, expected, assets):
    cfg = pixels.Config(str(assets / "gpt2"), config_overrides=f"n_embd={width}", **flags)
    pixels.adopt_saved_model(cfg)
    pixels.settle_defaults(cfg, pixels.open_source(cfg) if cfg.stage else None, pixels.Saved(), None)
    assert (cfg.head, cfg.optim, cfg.lr) == expected


def test_stage_2_goes_on_from_a_trained_head_with_a_learning_rate_that_suits_the_backbone(assets):
    cfg = pixels.Config(str(assets / "gpt2"), config_overrides="n_embd=768", head="columns", max_seq_length=8)
    pixels.settle_defaults(cfg, pixels.open_source(cfg), pixels.Saved(stage=1, flags={"head": "columns"}), None)
    assert cfg.lr == 1 / 768


def test_writing_is_scored_without_validation_data(trained, assets, tmp_path):
    flags = ["--backbone_path", trained / "final", "--train_data", trained / "a.txt"]
    out = Job("pixels", assets, valid=False).run(tmp_path, "--max_steps 1 --lr 0 --new_patches 12", *flags).out
    (scores,) = metrics(tmp_path, "legibility")
    assert scores["legibility"] > 0.9 and "valid_loss" not in scores and "legibility" in out.splitlines()[-1]


def test_lambada_is_scored_by_writing_the_last_word(trained, tmp_path):
    texts = ["the quick brown fox", TEXT * 9 + "the quick Brown.", "the quick brown cat", "fox jumps the quick"]
    data = tiny.write_rows(tmp_path / "a.jsonl", [{"text": text} for text in [*texts, "left out"]])
    (tmp_path / "words.txt").write_text("A fox, brown.")
    argv = [trained / "final", data, "--limit", 4, "--words", tmp_path / "words.txt"]
    scores = json.loads(Ranks("run/pixel_lambada.py", argv).succeeds().out.splitlines()[-1])
    assert scores == {
        "passages": 4,
        "accuracy": 3 / 4,
        "real_words": 3 / 4,
        "distinct_words": 2 / 4,
        "truncated": 1 / 4,
    }
    Ranks("run/pixel_lambada.py", [tmp_path, data]).refuses("no pixel model")


def test_the_layout_does_not_change_the_gradient(assets, tmp_path):
    for ranks, piece in ((1, 7), (2, 3)):
        flags = f"--optim adamw --dropout 0 --max_steps 1 --max_grad_norm 0 --micro_batch_size {piece}"
        Job("pixels", assets, valid=False).run(tmp_path / str(ranks), flags, ranks=ranks)
    whole = gradient(tmp_path / "1")
    assert (gradient(tmp_path / "2") - whole).norm() < 1e-5 * whole.norm()


def test_a_saved_model_takes_another_head(assets, tmp_path):
    job = Job("pixels", assets, valid=False)
    job.run(tmp_path / "plain", "--head plain --max_steps 2")
    source = ["--backbone_path", tmp_path / "plain/final"]
    out = job.run(tmp_path / "columns", "--head columns --optim muon --stage 1 --max_steps 1", *source).out
    assert "keeps the backbone and has its own" in out
    job.run(tmp_path / "columns", "--resume --max_steps 2", *source)  # the head and the optimiser are restored
    job.start(tmp_path / "columns", "--resume --optim adamw", *source).refuses("--optim")
    job.run(tmp_path / "mixture", "--head mixture --max_steps 0", *source)
    old, columns = (checkpoint(tmp_path / name)["model"] for name in ("plain", "columns"))
    assert all(columns[name].equal(weight) for name, weight in old.items() if name.startswith("backbone."))
    saved = pixels.read_saved(str(tmp_path / "columns/final"))
    assert saved.flags["head"] == "columns" and saved.glyphs["a"].unique().tolist() == [0, 255]
    weights = pixels.read_saved(str(tmp_path / "mixture/final")).weights
    assert weights["embed.linear.weight"].equal(old["embed.linear.weight"]) and weights["head.templates"].any()
    job.start(tmp_path / "grey", "--head columns --binary false").refuses("--binary")
