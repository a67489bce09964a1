import io
import json
import math
import random
import shutil

import numpy as np
import pytest
import tiny
import torch
from launcher import Ranks, checkpoint, metrics
from PIL import Image, ImageDraw, ImageFont, features
from pixel_helpers import ALPHABET, installed, renderer, settled, strips
from tiny import Job
from transformers import AutoModel, DynamicCache

import latent_gpt2 as pixels


@pytest.mark.parametrize("flags", [{}, {"binary": True}, {"patch_width": 12}, {"patch_width": 12, "binary": True}])
def test_the_reader_inverts_the_renderer_and_marks_mush(flags):
    drawing = renderer(monospace=True, **flags)
    reader, text = pixels.Reader(drawing, ALPHABET), "".join(random.Random(0).choices(ALPHABET + "  \n", k=2000))
    assert reader.read(drawing.patches(text) / 255) == text
    blend, noise = drawing.patches("etao").mean(0) / 255, np.random.default_rng(0).random(drawing.patch_pixels)
    assert reader.read(np.stack([blend, noise])) == pixels.UNREADABLE * 2


def test_a_prompts_pixels_are_a_prefix_of_the_whole_texts():
    drawing, text = renderer(), "AVATAR Wolf, office; just f(j) To"
    assert all(drawing.draw(text).startswith(drawing.draw(text[:end])) for end in range(len(text)))


@pytest.mark.parametrize(
    ("font", "word"),
    [
        ("", "g"),
        ("NotoSansCJK-Regular.ttc", "中"),
        ("NotoSansArabic-Regular.ttf", "مرحبا"),
        ("NotoSansDevanagari-Regular.ttf", "हिन्दी"),
    ],
)
def test_words_look_as_pillows_layout_engine_draws_them(font, word):
    if len(word) > 1 and not features.check("raqm"):
        pytest.skip("Pillow has no Raqm")
    drawing = renderer(font_file=font and installed(font) and font, pixels_per_patch=40)
    expected = Image.new("L", (300, 100))
    ImageDraw.Draw(expected).text((50, 30), word, 255, ImageFont.truetype(io.BytesIO(drawing.font_bytes), 20))
    got = Image.fromarray(drawing.patches(word).reshape(-1, 40).T)
    assert np.array_equal(*(np.asarray(image.crop(image.getbbox())) for image in (got, expected)))
    assert not drawing.missing(word)


@pytest.mark.parametrize("seed", range(8))
def test_strips_join_into_the_whole_corpus(seed, tmp_path):
    rng, documents = random.Random(seed), tiny.sentences(20, seed, most=40)
    wrapped = (document.replace(" the ", " \n\t the  ") for document in documents)
    (tmp_path / "a.txt").write_text("\n \n\n".join(wrapped))
    data = strips(
        tmp_path / "a.txt", max_seq_length=rng.randint(2, 30), patch_width=rng.randint(3, 30), monospace=seed == 0
    )
    drawn, real = data.draw(range(len(data)))
    whole = data.renderer.patches("\n".join(documents) + "\n")
    assert np.array_equal(drawn[real], whole[: real.sum()]) and len(whole) - real.sum() <= 1
    assert real[:-1].all() and not drawn[~real].any()
    assert set(data.words) == set(" ".join(documents).split())


def test_missing_characters_and_fonts(tmp_path, refusal, capsys):
    (tmp_path / "a.txt").write_text("plain words " * 50 + "中", "utf-8")
    assert "中" not in strips(tmp_path / "a.txt").alphabet
    assert "'中' x 1" in capsys.readouterr().out
    (tmp_path / "b.txt").write_text("中文 text", "utf-8")
    assert "'文' x 1" in refusal(strips, tmp_path / "b.txt")
    assert "--font_file" in refusal(renderer, font_file="NoSuchFont.ttf")


def network(assets, **flags):
    cfg = settled(model_name_or_path=str(assets / "gpt2"), pixels_per_patch=12, dpi=90, **flags)
    drawing = pixels.build_renderer(cfg, pixels.Saved())
    patches = torch.tensor(drawing.patches("the quick brown fox jumps over the lazy dog again")) / 255
    model = pixels.build_model(cfg, pixels.open_source(cfg), pixels.Saved()).eval().requires_grad_(False)
    model.head.start_from(patches)
    torch.nn.init.normal_(model.head.linear.weight, std=0.3)
    return model, patches[None]


HEADS = [{}, {"binary": True}, {"binary": True, "head": "mixture", "templates": 8}]


@pytest.mark.parametrize("flags", HEADS)
def test_changing_a_patch_changes_no_earlier_output(flags, assets):
    model, patches = network(assets, **flags)
    changed = patches.clone()
    changed[:, 7] = 1 - changed[:, 7]
    before, after = model(patches), model(changed)  # loss t is that of patch t + 1
    assert before[:, :6].equal(after[:, :6]) and (before[:, 6:8] != after[:, 6:8]).all()
    assert model.predict(patches, DynamicCache())[:, :7].equal(model.predict(changed, DynamicCache())[:, :7])


@pytest.mark.parametrize("flags", HEADS)
def test_cached_and_uncached_generation_agree(flags, assets):
    model, patches = network(assets, **flags)
    strip = patches[:, :5]
    for _ in range(8):
        patch = model.predict(strip, DynamicCache())[:, -1:]
        strip = torch.cat([strip, patch.round() if flags else patch], dim=1)
    written = model.generate(patches[:, :5], 8, temperature=0)
    torch.testing.assert_close(written, strip[:, 5:], rtol=0, atol=1e-4)
    assert (written.min(), written.max()) == (0, 1)


def test_the_mixture_is_an_exact_likelihood_and_samples_by_its_weights():
    torch.manual_seed(0)
    head, hidden = pixels.MixtureHead(3, 4, 5).requires_grad_(False), torch.randn(3)
    every_patch = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 4)
    head.start_from(every_patch[[3, 3, 9, 3, 1, 9, 14, 6, 2]])
    assert (head.templates > 0).float().equal(every_patch[[3, 9, 1, 14, 6]])
    probabilities = (-4 * head.loss(hidden.expand(16, 3), None, every_patch)).exp()
    assert probabilities.sum().item() == pytest.approx(1)
    draws = head.predict(hidden.expand(5000, 3), None, temperature=1).round() @ torch.tensor([8.0, 4, 2, 1])
    torch.testing.assert_close(draws.long().bincount(minlength=16) / 5000, probabilities, rtol=0, atol=0.03)


def test_padding_never_counts_and_the_baseline_is_the_inks_energy(assets, tmp_path):
    (tmp_path / "a.txt").write_text("the cat sees a dog")
    for length in (24, 99):
        data = ["--train_data", tmp_path / "a.txt", "--valid_data", tmp_path / "a.txt"]
        Job("pixels", assets).run(tmp_path / str(length), f"--head plain --dropout 0 --max_seq_length {length}", *data)
    for key in ("loss", "valid_loss"):
        short, long = ([row[key] for row in metrics(tmp_path / name, key)] for name in ("24", "99"))
        assert short == pytest.approx(long, rel=1e-4)
    patches = renderer(pixels_per_patch=12, dpi=90).patches("the cat sees a dog\n")[1:] / 255
    assert metrics(tmp_path / "99", "blank_loss")[0]["blank_loss"] == pytest.approx(np.mean(patches**2))


def test_stage_1_leaves_the_backbone_and_stage_2_goes_on_from_it(assets, tmp_path):
    job = Job("pixels", assets)
    job.run(tmp_path / "1", "--head plain --stage 1", ranks=2)
    job.run(tmp_path / "2", "--stage 2 --backbone_path", tmp_path / "1/final")
    stock, one, two = (
        AutoModel.from_pretrained(f).state_dict() for f in (job.model, tmp_path / "1/final", tmp_path / "2/final")
    )
    torch.testing.assert_close(one, stock, rtol=0, atol=0)
    assert [name for name in stock if two[name].equal(stock[name])] == ["wte.weight"]
    scores = [row["valid_loss"] for name in "12" for row in metrics(tmp_path / name, "valid_loss")]
    assert scores[0] != scores[1] == pytest.approx(scores[2])
    job.start(tmp_path / "3", "--binary --backbone_path", tmp_path / "1/final").refuses("--binary", "saved model")


def test_a_gpt2_trains_on_a_frozen_coders_latents_and_its_folder_is_all_that_writing_needs(assets, tmp_path):
    job = Job("pixels", assets)
    (tmp_path / "own.ttf").write_bytes(renderer().font_bytes)
    job.run(
        tmp_path / "coder",
        "--stage 0 --monospace --binary --latent_dim 16 --max_steps 150 --font_file own.ttf --render_path",
        tmp_path,
    )
    assert metrics(tmp_path / "coder", "read_back")[-1]["read_back"] > 0.99
    job.run(tmp_path / "run", "--max_steps 60 --half_coder true --coder_path", tmp_path / "coder/final")
    scores = metrics(tmp_path / "run", "valid_loss")[-1]
    assert checkpoint(tmp_path / "run")["fixed"]["head"] == "plain"
    assert scores["valid_loss"] < scores["mean_patch_loss"] < scores["blank_loss"]
    trained = checkpoint(tmp_path / "run")["model"]
    assert all(trained[f"coder.{name}"].equal(w) for name, w in checkpoint(tmp_path / "coder")["model"].items())
    shutil.rmtree(tmp_path / "coder")
    (tmp_path / "own.ttf").unlink()
    flags = ["--backbone_path", tmp_path / "run/final", "--output_dir", tmp_path, "--prompt"]
    assert Ranks(job.script, [*flags, "the c"]).succeeds().out.startswith("the c")
    assert Image.open(tmp_path / "continuation.png").getextrema() == (0, 255)
    Ranks(job.script, [*flags, "中"]).refuses("--prompt", "中")
    Ranks(job.script, [*flags, "a" * 24]).refuses("--prompt", "shorten")


def test_the_mixture_head_writes_what_it_learned_with_its_own_glyphs(assets, tmp_path):
    job, text = Job("pixels", assets), tmp_path / "a.txt"
    text.write_text("the quick brown fox jumps " * 40)
    flags = "--monospace --binary --head mixture --templates 32 --max_steps 150 --lr 1e-2 --new_patches 12 --dropout 0"
    job.run(tmp_path, flags, "--train_data", text, "--valid_data", text)
    first, last = metrics(tmp_path, "legibility")
    assert last["legibility"] == last["real_words"] == 1 > first["real_words"]
    assert last["bits_per_char"] == pytest.approx(last["valid_loss"] * 144 / math.log(2))
    assert (tmp_path / "pictures/step_000150.png").exists()
    other_freetype = "from PIL import ImageDraw\ntext = ImageDraw.ImageDraw.text\n"
    other_freetype += "ImageDraw.ImageDraw.text = lambda self, xy, *a, **k: text(self, (xy[0] + 3, xy[1] - 3), *a, **k)"
    flags = ["--backbone_path", tmp_path / "final", "--output_dir", tmp_path, "--temperature=0", "--prompt=the quick "]
    assert Ranks(job.script, flags, prelude=other_freetype).succeeds().out.startswith("the quick brown fox")


def test_without_validation_best_goes_by_the_mean_loss_between_looks(assets, tmp_path):
    Job("pixels", assets, valid=False).run(tmp_path, "--best_save_freq 2")
    means = np.reshape([row["loss"] for row in metrics(tmp_path)], (3, 2)).mean(axis=1)
    assert [row["avg_train_loss"] for row in metrics(tmp_path, "avg_train_loss")] == list(means)
    assert json.loads((tmp_path / "best/training.json").read_text())["score"] == means.min()


def test_blanks_and_fragments_do_not_flatter_the_scores():
    assert set(pixels.writing_scores(["      "], {"a"}).values()) == {0}
    scores = pixels.writing_scores(["at the The c\ufffdt zzz, ca"], {"the", "cat", "c", "t"})
    assert scores == {"legibility": 16 / 17, "real_words": 2 / 4, "distinct_words": 1 / 4}


def test_the_launch_is_checked(assets, tmp_path):
    Job("pixels", assets).start(tmp_path, "--num_node 4").refuses("--num_node", "1")
    Job("pixels", assets).start(tmp_path, "--num_gpu_per_node 4", ranks=2).refuses("--num_gpu_per_node", "2")


def test_a_later_stage_keeps_the_alphabet_of_the_earlier(assets, tmp_path):
    job = Job("pixels", assets, valid=False)
    (tmp_path / "a.txt").write_text("Zzz " * 9)
    job.run(tmp_path / "1", "--max_steps 0")
    job.run(tmp_path / "2", "--max_steps 0 --train_data", tmp_path / "a.txt", "--backbone_path", tmp_path / "1/final")
    first, second = (pixels.read_saved(tmp_path / name / "final").alphabet for name in "12")
    assert set(second) == {*first, "Z", "z"} and len(first) > 15


def test_a_glyph_with_no_ink_is_never_read():
    drawing = renderer(binary=True)
    drawing.pinned["_"] = bytes(2 * drawing.height)
    reader = pixels.Reader(drawing, "_no")
    assert [reader.read(drawing.patches(text) / 255) for text in ("no", "no on", "")] == ["no", "no on", ""]
