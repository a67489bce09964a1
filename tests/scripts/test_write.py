"""run/write.py, against plain loops over the model and MLQA's metrics worked out on paper."""

import csv
import json
import shutil
import sys

import pytest
import tiny
import torch
import transformers as hf
import write
from _generation import Generator
from causal_models import opening_tokenizer
from launcher import Ranks
from write import answer_scores

import common
from trainer_io import disk
from trainer_io.models import Source

WINDOW = 24
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
SHAPE |= {"initializer_range": 0.5, "max_position_embeddings": WINDOW, "tie_word_embeddings": False}
CAUSAL = {
    "gpt2": {},
    "llama": {},
    "gpt_neox": {},
    # It counts positions from the padding's start.
    "trocr": {"decoder_layers": 1, "decoder_ffn_dim": 32, "init_std": 0.5, "pad_token_id": 0},
}
SOURCES = tiny.sentences(11, 0, 9)


@pytest.fixture(scope="module")
def models(assets, tmp_path_factory):
    """Large weights make what a model writes depend on all that it sees."""
    folder, tokenizer = tmp_path_factory.mktemp("writers"), hf.AutoTokenizer.from_pretrained(assets / "gpt2")
    for name, more in CAUSAL.items():
        config = hf.AutoConfig.for_model(
            name, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **SHAPE | more
        )
        tiny.save(folder / name, hf.AutoModelForCausalLM.from_config, config, tokenizer)
    for name in ("t5", "mt5"):
        config = hf.AutoConfig.from_pretrained(assets / name, initializer_factor=5.0)
        tokenizer = hf.AutoTokenizer.from_pretrained(assets / name)
        tiny.save(folder / name, hf.AutoModelForSeq2SeqLM.from_config, config, tokenizer)
    return folder


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the script in this process, on the CPU, and gives what it printed."""
    monkeypatch.setattr(common, "pick_device", lambda: torch.device("cpu"))

    def call(model, *flags):
        monkeypatch.setattr(sys, "argv", ["write.py", "--model_name_or_path", *map(str, [model, *flags])])
        capsys.readouterr()
        write.main()
        return capsys.readouterr().out

    return call


@pytest.fixture
def predict(run, tmp_path):
    """Gives the output's rows, and the last line printed."""

    def call(model, path, *flags):
        out = run(model, "--input", path, "--output", tmp_path / "output", "--max_new_tokens", 6, *flags)
        rows = [json.loads(line) for line in (tmp_path / "output").read_bytes().splitlines()]
        (tmp_path / "output").unlink()
        return rows, json.loads(out.splitlines()[-1])

    return call


def load(folder):
    kind = hf.AutoModelForSeq2SeqLM if "t5" in folder.name else hf.AutoModelForCausalLM
    return kind.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def greedy(model, ids, count, window=WINDOW, ends=(0,)):
    written = []
    while len(written) < count:
        token = model(torch.tensor([(ids + written)[-window:]])).logits[0, -1].argmax().item()
        if token in ends:
            break
        written.append(token)
    return written


def printed(text, capsys):
    common.say(text)
    return capsys.readouterr().out


# ---------------------------------------------------------------- A prompt


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_causal_model_writes_past_its_positions(name, models, run, capsys):
    model, tokenizer = load(models / name)
    for prompt in ("the cat", "a dog sees " * 20):
        ids = tokenizer.encode(prompt)
        written = greedy(model, ids, 40)
        out = run(models / name, "--prompt", prompt, "--max_new_tokens", 40)
        assert len(written) > WINDOW and out.endswith(printed(tokenizer.decode(ids + written), capsys))
        assert out.startswith("notice") == (len(ids) > WINDOW)


def test_the_window_of_a_model_from_scratch_is_its_runs(models, run, capsys, tmp_path):
    folder = shutil.copytree(models / "gpt2", tmp_path / "final")
    model, tokenizer = load(folder)
    ids = tokenizer.encode("the cat")
    for from_scratch, flags, window in ((True, [], 5), (False, [], WINDOW), (True, ["--block_size", 7], 7)):
        (tmp_path / "run.json").write_text(json.dumps({"flags": {"from_scratch": from_scratch, "block_size": 5}}))
        out = run(folder, "--prompt", "the cat", "--max_new_tokens", 12, *flags)
        assert out == printed(tokenizer.decode(ids + greedy(model, ids, 12, window)), capsys)


def test_the_real_script_draws_the_sample_that_generate_draws_from_that_seed(models, capsys):
    model, tokenizer = load(models / "gpt2")
    torch.manual_seed(3)
    ids = model.generate(
        **tokenizer("a", return_tensors="pt"), max_new_tokens=9, do_sample=True, temperature=2.0, top_k=0
    )
    flags = ["--model_name_or_path", models / "gpt2", *"--prompt a --max_new_tokens 9 --temperature 2 --seed 3".split()]
    assert Ranks("run/write.py", flags).succeeds().out == printed(tokenizer.decode(ids[0]), capsys)


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", {"do_sample": False}),
        ("--temperature 0 --top_k 5", {"do_sample": False}),
        ("--temperature 2", {"temperature": 2.0}),
        ("--temperature 2 --top_k 5", {"temperature": 2.0, "top_k": 5}),
        ("--top_p 0.8", {"top_p": 0.8}),
    ],
)
def test_only_the_scripts_flags_decide_how_it_samples(flags, settings, models, run, capsys, tmp_path):
    model, tokenizer = load(models / "gpt2")
    folder = shutil.copytree(models / "gpt2", tmp_path / "model")
    own = {"repetition_penalty": 0.01, "top_p": 0.1, "num_beams": 3, "do_sample": True, "_from_model_config": False}
    disk.update_json(folder / "generation_config.json", own)
    torch.manual_seed(42)
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": 12} | settings
    ids = model.generate(**tokenizer("a", return_tensors="pt"), **settings)
    assert run(folder, "--prompt", "a", "--max_new_tokens", 12, *flags.split()) == printed(
        tokenizer.decode(ids[0]), capsys
    )


def test_under_bf16_large_logits_do_not_tie(models, run, tmp_path):
    model, tokenizer = load(models / "gpt_neox")
    model.base_model.final_layer_norm.bias.data[0] = 10_000  # as in Pythia, all logits share a large part
    model.get_output_embeddings().weight.data[:, 0] = 1
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    flags = ["--prompt", "the cat", "--max_new_tokens", 1]
    assert run(tmp_path, *flags, "--precision", "bf16").splitlines()[-1] == run(tmp_path, *flags).splitlines()[-1]


@pytest.mark.parametrize("from_scratch", [False, True])
def test_every_window_opens_as_the_tokenizer_opens_a_text(from_scratch, assets, models, run, capsys, tmp_path):
    tokenizer = opening_tokenizer(assets)
    config = hf.AutoConfig.from_pretrained(models / "llama", vocab_size=len(tokenizer), max_position_embeddings=6)
    tiny.save(tmp_path / "final", hf.AutoModelForCausalLM.from_config, config, tokenizer)
    (tmp_path / "run.json").write_text(json.dumps({"flags": {"from_scratch": from_scratch}}))
    model, (opening, *ids) = load(tmp_path / "final")[0], tokenizer.encode("the cat")
    for _ in range(9):
        ids += greedy(model, [opening, *ids[-5:]], 1)
    assert run(tmp_path / "final", "--prompt", "the cat", "--max_new_tokens", 9) == printed(
        tokenizer.decode(ids), capsys
    )


@pytest.mark.parametrize("name", ["t5", "mt5"])
def test_a_sentinel_in_a_source_is_one_and_other_specials_are_text(name, models):
    generator = Generator(Source(common.Flags(str(models / name))), None, 1, {})
    sentinel = f"{'▁' * (name == 'mt5')}<extra_id_1>"
    tokens = generator.tokenizer.convert_ids_to_tokens(generator.encode("the <extra_id_1> cat </s>"))
    assert tokens == ["▁the", sentinel, "▁cat", "▁", *"</s>", "</s>"]


# ---------------------------------------------------------------- A file


@pytest.mark.parametrize("name", ["t5", "mt5"])
def test_a_t5_predicts_in_batches_what_generate_gives_each_row(name, models, run, predict, tmp_path):
    model, tokenizer = load(models / name)
    expected = []
    for source in SOURCES:
        ids = model.generate(**tokenizer(source, return_tensors="pt"), max_new_tokens=6)[0].tolist()
        expected.append(tokenizer.decode([token for token in ids if 2 < token < len(tokenizer)]))
    assert len(set(expected)) > 5 and "<extra_id_" in "".join(expected)
    rows = [{"ID": number, "Source": source} for number, source in enumerate(SOURCES)]
    found, result = predict(models / name, tiny.write_rows(tmp_path / "a.jsonl", rows), "--batch_size", 4)
    assert found == [row | {"prediction": text} for row, text in zip(rows, expected, strict=True)]
    assert result["rows"] == 11 and "f1" not in result
    assert run(models / name, "--prompt", SOURCES[0], "--max_new_tokens", 6) == expected[0] + "\n"


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_model_predicts_in_batches_what_each_row_gets_alone(name, models, predict, monkeypatch, tmp_path):
    """Some rows end early, at the tokenizer's end and not the config's. One fills the window, and one is cut."""
    folder = shutil.copytree(models / name, tmp_path / name)
    model, tokenizer = load(folder)
    sources = [*SOURCES, " cat" * (WINDOW - 2), " dog sees" * WINDOW]
    prompts = [tokenizer.encode(source) for source in sources]
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(next(t for t in greedy(model, prompts[0], 6)[1:] if t < 257))
    tokenizer.save_pretrained(folder)
    expected = [greedy(model, ids, 6, ends=(tokenizer.eos_token_id,)) for ids in prompts]
    monkeypatch.setattr(write, "BATCHES_AT_ONCE", 2)
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"source": source} for source in sources])
    sizes, generate = [], Generator.generate
    monkeypatch.setattr(Generator, "generate", lambda self, rows: sizes.append(len(rows)) or generate(self, rows))
    found, result = predict(folder, path, "--batch_size", 4)
    assert max(sizes) == (1 if name == "trocr" else 4)
    assert [row["prediction"] for row in found] == [tokenizer.decode([i for i in ids if i]) for ids in expected]
    assert result["truncated_sources"] == 1
    assert result["truncated_predictions"] == sum(len(ids) == 6 for ids in expected) < 13


@pytest.mark.parametrize(
    ("prediction", "references", "exact", "f1"),
    [
        ("The  Dog's\tbone.", ["a dogs (bone)"], 1, 1),
        ("red cat", ["cat red"], 0, 1),
        ("red red cat", ["red dog"], 0, 2 / 5),  # precision 1/3 and recall 1/2
        ("red cat", ["dog", "cat", "a red cat!"], 1, 1),
        ("red cat", ["cat", "red cat sees"], 0, 4 / 5),
        ("theatre", ["atre"], 0, 0),
        ("well-known", ["well known"], 0, 0),
        ("“red” $5", ["red 5"], 1, 1),
        ("长江大桥。", ["长江大桥"], 1, 1),
        ("长江 2号桥", ["长江"], 0, 4 / 7),  # five words against two
        ("แมว", ["แมวดำ"], 0, 3 / 4),
        ("서울 시장", ["서울"], 0, 2 / 3),  # Korean has spaces
        ("", [], 1, 1),
        ("cat", [], 0, 0),
        ("", [".", "cat"], 0, 0),
    ],
)
def test_the_metrics_are_mlqas(prediction, references, exact, f1):
    assert answer_scores(prediction, references) == pytest.approx({"exact_match": exact, "f1": f1})


def test_squads_rows_are_scored_with_the_fields_of_the_run(models, predict, tmp_path):
    model = shutil.copytree(models / "t5", tmp_path / "run/final")
    plain = tiny.write_rows(tmp_path / "plain.jsonl", [{"source": f"the {text}"} for text in SOURCES[:4]])
    texts = [row["prediction"] for row in predict(model, plain)[0]]
    answers = [{"text": ["dog", texts[0]]}, {"text": [f"{texts[1]} river"]}, {"text": []}, None]
    rows = [{"question": text, "answers": answer} for text, answer in zip(SOURCES, answers, strict=False)]
    fields = ["source=the {question}", "target=answers.text"]
    (tmp_path / "run/run.json").write_text(json.dumps({"flags": {"fields": fields}}))
    found, result = predict(model, tiny.write_rows(tmp_path / "squad.jsonl", rows))
    assert [row["prediction"] for row in found] == texts == [row["prediction"] for row in predict(model, plain)[0]]
    assert result["scored_rows"] == 3 and result["exact_match"] == 1 / 3
    assert 1 / 3 < result["f1"] == pytest.approx((1 + answer_scores(texts[1], answers[1]["text"])["f1"]) / 3)


def test_a_real_run_hands_on_its_fields(assets, predict, tmp_path):
    rows = [{"question": text, "answers": {"text": ["cat", "a dog"], "answer_start": [0, 9]}} for text in SOURCES]
    path = tiny.write_rows(tmp_path / "squad.jsonl", rows)
    flags = "--max_steps 1 --fields source=question target=answers.text --train_data"
    tiny.Job("t5", assets, valid=False).run(tmp_path / "run", flags, path)
    assert predict(tmp_path / "run/final", path)[1]["scored_rows"] == len(rows)


def test_what_is_out_of_vocabulary_is_counted(models, run, predict, tmp_path):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"source": "the cat"}, {"source": "the Ж"}])
    assert predict(models / "t5", path)[1]["out_of_vocabulary_sources"] == 1
    assert "out of vocabulary" in run(models / "t5", "--prompt", "Ж", "--max_new_tokens", 1)
    assert "out of vocabulary" not in run(models / "gpt2", "--max_new_tokens", 1)


def test_rows_are_predicted_as_they_are_read(models, predict, monkeypatch, tmp_path):
    events, of_row, generate = [], write.Examples._of_row, Generator.generate
    monkeypatch.setattr(write.Examples, "_of_row", lambda *given: events.append("r") or of_row(*given))
    monkeypatch.setattr(Generator, "generate", lambda *given: events.append("W") or generate(*given))
    monkeypatch.setattr(write, "BATCHES_AT_ONCE", 2)
    predict(models / "gpt2", tiny.write_rows(tmp_path / "a.jsonl", [{"source": "a"}] * 11), "--batch_size", 2)
    assert "".join(events).endswith("rrrrWW" * 2 + "rrrWW")


def test_tables_and_lines_of_text_are_read(models, predict, tmp_path):
    sources = ["问题：a cat", 'the "dog",\nsees']
    expected = predict(models / "mt5", tiny.write_rows(tmp_path / "a.jsonl", [{"source": s} for s in sources]))[0]
    with (tmp_path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["Asked", "target"], [sources[0], "cat"], [sources[1], ""]])
    found, result = predict(models / "mt5", tmp_path / "a.csv", "--fields", "source=asked")
    assert [(row["Asked"], row["prediction"]) for row in found] == [tuple(row.values()) for row in expected]
    assert result["scored_rows"] == 1
    (tmp_path / "a.txt").write_text(f"\n{sources[0]}答案：{expected[0]['prediction']}\n", "utf-8")
    assert predict(models / "mt5", tmp_path / "a.txt")[1]["exact_match"] == 1


def test_source_and_prediction_together_are_what_a_sentencepiece_model_wrote(assets, predict, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(assets / "t5")
    config = hf.LlamaConfig(vocab_size=len(tokenizer), tokenizer_class="T5Tokenizer", **SHAPE)
    tiny.save(tmp_path / "model", hf.LlamaForCausalLM, config, tokenizer)
    model = load(tmp_path / "model")[0]
    prompts = tokenizer(SOURCES, add_special_tokens=False).input_ids
    expected = [tokenizer.decode(ids + greedy(model, ids, 1, ends=(0, 1, 2))) for ids in prompts]
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"source": source} for source in SOURCES])
    found = predict(tmp_path / "model", path, "--max_new_tokens", 1)[0]
    assert [row["source"] + row["prediction"] for row in found] == expected
    assert any(row["prediction"].startswith(" ") for row in found)


def test_a_line_fills_a_template_of_one_column_or_is_refused(models, predict, refusal, tmp_path):
    model = shutil.copytree(models / "t5", tmp_path / "run/final")
    (lines := tmp_path / "a.txt").write_text("\n".join(SOURCES[:4]))

    def texts(path, *flags):
        return [row["prediction"] for row in predict(model, path, *flags)[0]]

    bare = texts(lines)
    filled = texts(tiny.write_rows(tmp_path / "a.jsonl", [{"source": f"red: {text}"} for text in SOURCES[:4]]))
    for source, expected in (("red: {Question}", filled), ("question", bare)):
        disk.update_json(tmp_path / "run/run.json", {"flags": {"fields": [f"source={source}", "target=label"]}})
        assert texts(lines) == expected
    assert texts(lines, "--fields", "source=red: {line}") == filled != bare
    disk.update_json(tmp_path / "run/run.json", {"flags": {"fields": ["source={question} {context}"]}})
    assert "a.txt:1: one line cannot fill" in refusal(texts, lines)
    assert texts(lines, "--fields") == bare


def test_a_list_in_a_tables_cell_is_a_list(models, predict, tmp_path):
    (found,), _ = predict(models / "t5", tiny.write_rows(tmp_path / "a.jsonl", [{"source": "a cat"}]))
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        targets = [["dog", found["prediction"]], [], ""]  # as pandas writes them
        csv.writer(file).writerows([["source", "target"], *(["a cat", target] for target in targets)])
    result = predict(models / "t5", tmp_path / "a.csv")[1]
    assert (result["scored_rows"], result["exact_match"]) == (2, 0.5)


@pytest.mark.parametrize(
    ("row", "flags", "words"),
    [
        ({"question": "a"}, "", "a.jsonl:2: no column gives the source"),
        ({"target": "a"}, "", "a.jsonl:2: no column gives the source"),
        ({"source": " "}, "", "a.jsonl:2: the source is empty"),
        ({"source": "web", "text": "a"}, "", "a.jsonl:2: has a source and a text"),
        ({"source": "a", "target": {"text": ["b"]}}, "", "a.jsonl:2: 'target' must hold text"),
        ({"source": "a", "prediction": "b"}, "", "a.jsonl:2: has a column 'prediction'"),
        ({"source": "a", "answers": {"text": ["b"]}}, "--fields target=answers.txt", "--fields"),
        ({"source": "a"}, "--fields source=question", "--fields"),
        ({"source": "a"}, "--output a.jsonl", "new file"),
        ({"source": "a"}, "--output b.csv", ".jsonl"),
        ({"source": "a"}, "--prompt a", "either"),
        ({"source": "a"}, "--top_p 0", "--top_p"),
        ({"source": "a"}, "--block_size 25", "24 positions"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(row, flags, words, models, run, refusal, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Source, "load_model")
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"source": "a"}, row])
    assert words in refusal(run, models / "gpt2", "--input", path, "--output", "b.jsonl", *flags.split())
    assert list(tmp_path.iterdir()) == [path]


def test_an_interrupted_prediction_leaves_nothing(models, predict, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(write, "answer_scores", interrupt)
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"source": "a"}, {"source": "a", "target": "b"}])
    with pytest.raises(KeyboardInterrupt):
        predict(models / "gpt2", path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_model_that_sees_ahead_is_refused(assets, run, refusal):
    assert "not causal" in refusal(run, assets / "bert", "--prompt", "a")
