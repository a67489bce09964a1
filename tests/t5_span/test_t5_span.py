import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from launcher import Ranks, assert_same_bits, checkpoint, gradient, metrics, torchrun_arguments
from t5_models import corpus
from tiny import KILL, Job, at_step
from transformers import Adafactor, AutoModelForSeq2SeqLM, AutoTokenizer

import common
import t5_span
from t5_span import make_pair
from trainer_io import stored_flags
from trainer_io.checkpoints import distinct_weights

SENTINELS, EOS = range(-2, -2000, -1), -1


def test_source_and_target_splice_back_to_the_window():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        length, rate, span = int(2 ** rng.uniform(1, 11)), rng.uniform(0.01, 0.99), rng.uniform(1, 12)
        source, target = (x.tolist() for x in t5_span.corrupt_spans(np.arange(length), rate, span, SENTINELS, EOS, rng))
        assert source.pop() == target.pop() == EOS
        spans = {}
        for token in target:
            spans.setdefault(token, []) if token < 0 else spans[min(spans)].append(token)
        assert [t for t in source if t < 0] == list(spans) == list(SENTINELS[: len(spans)])
        assert [t for token in source for t in spans.get(token, [token])] == list(range(length))
        assert all(spans.values()) and not any(a < 0 and b < 0 for a, b in zip(source, source[1:], strict=False))
        hidden = sum(map(len, spans.values()))
        assert abs(hidden - length * rate) <= 1
        assert abs(len(spans) - hidden / span) <= 1 or len(spans) == length - hidden


def test_the_window_is_the_longest_that_fits():
    rng = np.random.default_rng(0)

    def lengths(window, rate, span):
        return tuple(map(len, t5_span.corrupt_spans(np.arange(window), rate, span, SENTINELS, EOS, rng)))

    assert t5_span.window_length(512, 512, 0.15, 3) == 568 and lengths(568, 0.15, 3) == (512, 114)
    for _ in range(200):
        limits, rate, span = rng.integers(3, 600, 2), rng.uniform(0.05, 0.9), rng.uniform(1, 10)
        window = t5_span.window_length(*limits, rate, span)
        assert (lengths(window, rate, span) <= limits).all() and (lengths(window + 1, rate, span) > limits).any()
        assert (lengths(rng.integers(2, window + 1), rate, span) <= limits).all()  # a corpus's tail
        source, target = t5_span.split_prefix(tokens := np.arange(rng.integers(2, max(limits) + 1)), *limits, EOS, rng)
        assert (
            [*source[:-1], *target[:-1]] == list(tokens)
            and 2 <= len(source) <= limits[0]
            and 2 <= len(target) <= limits[1]
        )


@pytest.mark.parametrize("name", ["t5", "mt5"])
def test_packing_keeps_every_token_and_special_strings_stay_text(name, assets, tmp_path):
    lines = [*tiny.sentences(30, 0), "a <pad> cat </s> sees <extra_id_0> <unk>"]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    data, tokenizer = corpus(assets / name, tmp_path / "a.txt", source_max_token_len=60)
    windows = [data[index][1:].tolist() for index in range(len(data))]
    assert {len(window) for window in windows[:-1]} == {t5_span.window_length(60, 512, 0.15, 3)}
    text = "".join("\n" if i == 1 else tokenizer.convert_ids_to_tokens(i) for window in windows for i in window)
    assert [line.strip() for line in text.replace("▁", " ").splitlines()] == lines
    assert not {0, 2, *t5_span.sentinel_ids(tokenizer).values()} & {i for window in windows for i in window}
    assert tokenizer.convert_ids_to_tokens(data.sentinels[2]).lstrip("▁") == "<extra_id_2>"
    draws = [make_pair(data, 0, (1, epoch))[0].tolist() for epoch in (0, 0, 1, 2, 3)]
    assert draws[0] == draws[1] and len(set(map(tuple, draws))) > 1


def test_supervised_rows(assets, tmp_path, capsys):
    rows = [
        {"text": "问题：天地答案：人"},
        {"text": "问题:答案:山 答案: 水"},
        {"source": "a cat", "target": "dog " * 20},
    ]
    rows += [{"text": "山问题：天答案：地", "source": "wiki"}, {"text": "问题：天"}]
    data, tokenizer = corpus(assets / "mt5", tiny.write_rows(tmp_path / "a.jsonl", rows), target_max_token_len=5)
    pairs = [[tokenizer.decode(ids) for ids in make_pair(data, index)] for index in range(len(data)) if data[index][0]]
    assert pairs == [["问题：天地</s>", "人</s>"], ["问题:答案:山</s>", "水</s>"], ["a cat</s>", "dog dog dog dog</s>"]]
    assert "3 rows with a source and a target, of which 0 sources and 1 targets are" in capsys.readouterr().out
    (tmp_path / "b.txt").write_text("q. cat (a) dog\n")
    data, _ = corpus(assets / "mt5", tmp_path / "b.txt", question_marker="q.", answer_marker="(a)", max_unk_share=1)
    assert tokenizer.decode(make_pair(data, 0)[1]) == "dog</s>"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--source_max_token_len 2048", ["2,274", "114 sentinels", "100"]),
        ("--source_max_token_len 512 --max_extra_id 20", ["28 sentinels", "20"]),
        ("--model_type t5", ["--model_type", "mt5"]),
        ("--strategy fsdp --optimizer adafactor", ["adafactor", "adamw"]),
    ],
)
def test_refusals(flags, words, assets, tmp_path):
    Job("t5", assets).start(tmp_path, flags).refuses(*words)


def test_a_corpus_that_the_tokenizer_cannot_spell_is_refused(assets, tmp_path, refusal):
    (tmp_path / "a.txt").write_text("Привет, мир\n", "utf-8")
    assert "<unk>" in refusal(corpus, assets / "t5", tmp_path / "a.txt")


@pytest.mark.parametrize("name", ["t5", "mt5", "wide"])
def test_loss_and_gradient_equal_hugging_faces(name, assets, tmp_path, world):
    folder = assets / name
    if name == "wide":
        tiny.build_t5(folder := tmp_path / "wide", multilingual=True, filler=66_000)
    data, _ = corpus(folder, assets / "mixed_train.txt", source_max_token_len=24)
    pairs = [make_pair(data, index) for index in range(5)]
    assert len({len(target) for _, target in pairs}) > 1 and (name != "wide" or pairs[0][0][0] > 65_535)
    theirs, ours = (AutoModelForSeq2SeqLM.from_pretrained(folder) for _ in range(2))
    tensors = [[torch.tensor(ids[None], dtype=torch.int64) for ids in pair] for pair in pairs]
    expected = sum(theirs(input_ids=source, labels=target).loss * target.numel() for source, target in tensors)
    loss = sum(t5_span.Seq2SeqLoss(ours, world)(batch) for batch in t5_span.collate(pairs, 3, world))
    (loss + expected).backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        *([p.grad for p in model.parameters()] for model in (ours, theirs)), rtol=1e-3, atol=2e-4
    )


def test_fsdp_equals_ddp_and_each_resumes_the_other(assets, tmp_path):
    job, flags = Job("t5", assets), "--optimizer adamw --dropout 0 --save_steps 1 --resume --show_training_ex 2"
    for strategy, ranks in (("ddp", 2), ("deepspeed_stage_3", 3)):
        job.start(tmp_path / strategy, flags, "--strategy", strategy, ranks=ranks, prelude=at_step(2, KILL)).is_killed()
    one, other = gradient(tmp_path / "ddp"), gradient(tmp_path / "deepspeed_stage_3")
    assert (one - other).norm() < 1e-5 * one.norm()
    assert "prediction:" in job.run(tmp_path / "ddp", flags, "--strategy", "fsdp", ranks=3).out
    job.run(tmp_path / "deepspeed_stage_3", flags, "--strategy", "ddp", ranks=1)
    job.run(tmp_path / "whole", flags)
    for name in ("ddp", "deepspeed_stage_3"):
        for key in ("loss", "valid_loss"):
            got, expected = ([row[key] for row in metrics(tmp_path / run, key)] for run in (name, "whole"))
            assert got == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "flags", "separate"),
    [
        ("mt5", "--strategy fsdp --precision bf16 --gradient_checkpointing", True),
        ("mt5", "--from_scratch", True),
        ("t5", "--from_scratch --config_overrides tie_word_embeddings=false,scale_decoder_outputs=false", True),
        ("t5", "--strategy fsdp --training_objective prefix_lm", False),
    ],
)
def test_a_separate_head_stays_separate_and_a_tied_one_tied(name, flags, separate, assets, tmp_path):
    job, arguments = Job("t5", assets), (tmp_path, f"{flags} --save_steps 2 --resume --model_name", assets / name)
    job.start(*arguments, ranks=2, prelude=at_step(3, KILL)).is_killed()
    job.run(*arguments, ranks=2)
    model, saved = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "final"), checkpoint(tmp_path)["model"]
    assert model.lm_head.weight.equal(model.shared.weight) != separate and t5_span.shares_head(model.config) != separate
    assert model.decoder.embed_tokens.weight is model.shared.weight
    torch.testing.assert_close(distinct_weights(model), saved, rtol=0, atol=0)


def test_epochs_patience_and_top_k_survive_a_resume(assets, tmp_path):
    job = Job("t5", assets)
    job.flags[job.flags.index("--max_steps") : job.flags.index("--max_steps") + 2] = ["--max_epochs", "9"]
    # Asked to maximise a loss that falls, the run finds its best epoch in the first.
    flags = "--global_batch_size 16 --lr 3e-2 --warmup 0 --monitor valid_loss --mode max --patience 3 --save_top_k 2"
    flags += " --save_steps 1 --resume"
    assert "stopping early" in job.run(tmp_path / "whole", flags, ranks=2).out
    examples = len(corpus(job.model, job.train, source_max_token_len=24)[0])
    ends = [math.ceil(epoch * examples / 16) for epoch in range(1, 5)]
    rows, losses = metrics(tmp_path / "whole", "epoch"), [row["loss"] for row in metrics(tmp_path / "whole")]
    assert [(row["epoch"], row["step"]) for row in rows] == list(enumerate(ends, 1)) and len(losses) == ends[-1]
    assert rows[1]["avg_train_loss"] == pytest.approx(np.mean(losses[ends[0] : ends[1]]))
    assert sorted(path.name for path in tmp_path.glob("whole/epochs/*")) == ["epoch_0001", "epoch_0002"]
    job.start(tmp_path / "broken", flags, ranks=2, prelude=at_step(ends[2] + 2, KILL)).is_killed()
    for _ in range(2):  # the second time it has finished
        job.run(tmp_path / "broken", flags, ranks=2)
        assert_same_bits(tmp_path / "whole", tmp_path / "broken")


def test_a_new_monitor_forgets_the_epochs_that_the_old_one_judged(assets, tmp_path):
    job, flags = Job("t5", assets), "--global_batch_size 99 --patience 2 --resume --warmup 0 --dropout 0"
    job.run(tmp_path, flags, "--monitor", "valid_accuracy", "--max_steps", 2)
    assert "stopping early" not in job.run(tmp_path, flags, "--monitor", "valid_loss").out
    losses = [row["valid_loss"] for row in metrics(tmp_path, "valid_loss") if row["step"] > 2]
    assert list(checkpoint(tmp_path)["progress"]["epoch_scores"].values()) == losses and len(losses) == 4


def test_a_run_that_its_training_loss_stops_early_is_evaluated_at_that_step(assets, tmp_path):
    flags = "--global_batch_size 99 --lr 3e-2 --warmup 0 --monitor avg_train_loss --mode max --patience 2"
    assert "stopping early" in Job("t5", assets).run(tmp_path, flags).out
    assert [row["step"] for row in metrics(tmp_path, "valid_loss")] == [0, 3] and len(metrics(tmp_path)) == 3


def test_the_defaults_follow_the_strategy_and_flags_win():
    def parsed(*flags):
        t5_span.check_flags(cfg := common.parse_flags(t5_span.Config, "", flags))
        return cfg.optimizer, cfg.lr, cfg.weight_decay

    assert parsed() == ("adafactor", 1e-3, 0)
    assert parsed("--strategy", "deepspeed_stage_3") == ("adamw", 1e-4, 0.01)
    assert parsed("--strategy", "fsdp", "--lr", "1e-3", "--l2", "0.") == ("adamw", 1e-3, 0)


@pytest.mark.parametrize("decay", [0.0, 0.3])
def test_adafactor_takes_the_steps_of_transformers_and_goes_on_from_its_state(decay):
    torch.manual_seed(0)
    ours = [torch.randn(shape, requires_grad=True) for shape in ((5000, 6), (3, 70), (9,), (4, 4))]
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    optimizer = t5_span.build_optimizer(ours, t5_span.Config(optimizer="adafactor", lr=0.1, weight_decay=decay))
    reference = Adafactor(common.decay_groups(theirs, decay), 0.1, scale_parameter=False, relative_step=False)
    for step in range(8):
        for one, other in zip(ours, theirs, strict=True):
            is_used = torch.rand(len(one), *[1] * (one.ndim - 1)) < 0.7 * (len(one) != 4)  # rows and a matrix get none
            one.grad = torch.randn_like(one) * is_used * 10.0 ** (step % 3 - 2)  # a leap in size makes it clip
            other.grad = one.grad.clone()
        if step == 5:
            optimizer.load_state_dict(
                optimizer.state_dict() | {"state": copy.deepcopy(reference.state_dict()["state"])}
            )
        optimizer.step()
        reference.step()
        torch.testing.assert_close(ours, theirs)


def test_exact_match_is_greedy_decodings_and_the_two_losses_stand_apart(assets, tmp_path):
    rows = [
        {"source": f"the {word}", "target": " ".join([word] * (1 + n % 3))} for n, word in enumerate(tiny.WORDS[:9])
    ]
    train = tiny.write_rows(tmp_path / "train.jsonl", rows[:5])
    valid = tiny.write_rows(tmp_path / "valid.jsonl", [*rows, {"text": "a cat sees a dog"}])
    job, flags = Job("t5", assets), "--max_steps 80 --lr 3e-2 --dropout 0 --monitor exact_match --micro_batch_size 7"
    job.run(tmp_path, flags, "--train_data", train, "--valid_data", valid, ranks=2)
    model, tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "best"),
        AutoTokenizer.from_pretrained(job.model),
    )
    matches, loss, count = [], 0, 0
    for row in rows:
        source, target = (tokenizer(row[name], return_tensors="pt").input_ids for name in ("source", "target"))
        matches.append(model.generate(source, max_new_tokens=8)[:, 1:].equal(target))
        loss += model(source, labels=target).loss.item() * target.numel()
        count += target.numel()
    scores = metrics(tmp_path, "exact_match")[-1]
    assert 0 < scores["exact_match"] == np.mean(matches) < 1
    assert scores["supervised_loss"] == pytest.approx(loss / count, rel=1e-4)
    assert (scores["valid_loss"] - scores["span_loss"]) * (scores["valid_loss"] - scores["supervised_loss"]) < 0
    written = Ranks("run/write.py", ["--model_name_or_path", tmp_path / "best", "--prompt", rows[1]["source"]])
    assert written.succeeds().out.strip() == rows[1]["target"]


def test_the_scaled_adamw_follows_its_formula():
    torch.manual_seed(0)
    tensors = [torch.nn.Parameter(torch.randn(4, 5) * size) for size in (3, 0.1, 1e-5)]
    optimizer = t5_span.build_optimizer(tensors, t5_span.Config(optimizer="adamw_rms", weight_decay=0.0))
    expected, means, squares = [t.detach().clone() for t in tensors], [0] * 3, [0] * 3
    for step in (1, 2, 3):
        for index, (tensor, group) in enumerate(zip(tensors, optimizer.param_groups, strict=True)):
            tensor.grad, group["lr"] = torch.randn(4, 5), 0.02
            means[index] = 0.9 * means[index] + 0.1 * tensor.grad
            squares[index] = 0.95 * squares[index] + 0.05 * tensor.grad**2
            update = means[index] / (1 - 0.9**step) / (squares[index] / (1 - 0.95**step)).sqrt()
            expected[index] -= 0.02 * max(1e-3, expected[index].square().mean().sqrt()) * update
        t5_span.scale_lr_by_rms(optimizer.param_groups)
        optimizer.step()
    torch.testing.assert_close([t.detach() for t in tensors], expected, rtol=1e-4, atol=1e-9)


def test_the_from_scratch_recipe_gives_the_same_weights_sharded(assets, tmp_path):
    job = Job("t5", assets, valid=False)
    _, argv = torchrun_arguments(["run/t5_from_scratch.sh"], tmp_path, {})
    job.flags = argv + job.flags
    for strategy, ranks in (("ddp", 1), ("fsdp", 3)):
        job.run(tmp_path / strategy, f"--strategy {strategy} --max_steps 3 --warmup 0 --lr 2e-2", ranks=ranks)
    torch.testing.assert_close(*(checkpoint(tmp_path / name)["model"] for name in ("ddp", "fsdp")), rtol=0, atol=1e-3)
    assert [row["lr"] for row in metrics(tmp_path / "fsdp")] == pytest.approx([2e-2, (2e-2 + 1e-5) / 2, 1e-5])


def test_corrupt_spans_takes_a_list_and_says_when_sentinels_run_out():
    listed, array = (
        t5_span.corrupt_spans(x, 0.3, 2, SENTINELS, EOS, np.random.default_rng(0))
        for x in ([*range(20)], np.arange(20))
    )
    assert all(map(np.array_equal, listed, array))
    with pytest.raises(ValueError, match="need 3 sentinels, and there are 2"):
        t5_span.corrupt_spans([*range(20)], 0.3, 2, [-2, -3], EOS, np.random.default_rng(0))


@pytest.mark.parametrize("name", ["t5", "mt5"])
def test_a_supervised_row_has_sentinels_and_a_document_has_text(name, assets, tmp_path):
    rows = [{"source": "the <extra_id_0> sees", "target": "<extra_id_0> dog"}, {"text": "the <extra_id_0> sees"}]
    data, tokenizer = corpus(assets / name, tiny.write_rows(tmp_path / "a.jsonl", rows))
    source, target = (tokenizer.convert_ids_to_tokens(ids) for ids in make_pair(data, 0))
    sentinel = "▁" * (name == "mt5") + "<extra_id_0>"
    assert (source, target) == (["▁the", sentinel, "▁sees", "</s>"], [sentinel, "▁dog", "</s>"])
    assert sentinel not in tokenizer.convert_ids_to_tokens(data[1][1:])


def test_targets_that_cannot_be_spelled_are_judged_by_themselves_and_never_match(assets, tmp_path, refusal, world):
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"source": "the cat " * 50, "target": word} for word in ("ж", "dog")])
    assert "33.3% in targets" in refusal(corpus, assets / "t5", path)
    data, _ = corpus(assets / "t5", path, max_unk_share=1)

    class Oracle(torch.nn.Module):
        def forward(self, batch):
            return torch.zeros(batch.target.numel()), batch.target.flatten()

    assert t5_span.evaluate(Oracle(), {"": data}, world)["exact_match"] == 0.5


@pytest.mark.parametrize("name", ["t5", "mt5"])
def test_a_token_that_a_user_added_keeps_its_id(name, assets):
    tokenizer = AutoTokenizer.from_pretrained(assets / name)
    tokenizer.add_tokens(["<hl>"])
    assert t5_span.plain_encoder(tokenizer)(["a <hl> cat"]) == [tokenizer.encode("a <hl> cat")[:-1]]


def test_a_gap_in_the_sentinels_that_a_window_needs_is_refused(refusal):
    tokenizer = SimpleNamespace(get_vocab=lambda: {"<extra_id_0>": 9, "<extra_id_1>": 8, "<extra_id_3>": 6})
    assert t5_span.window_sentinels(tokenizer, 40, t5_span.Config()) == [9, 8]
    assert "needs 3 sentinels" in refusal(t5_span.window_sentinels, tokenizer, 60, t5_span.Config())


def test_the_loss_that_a_reader_edits_runs_in_training_and_validation(assets, tmp_path):
    job, flags = Job("t5", assets), "--max_steps 1 --dropout 0"
    doubled = "import torch.nn.functional as F\nF.cross_entropy = lambda *a, f=F.cross_entropy, **k: 2 * f(*a, **k)"
    job.run(tmp_path / "plain", flags)
    job.run(tmp_path / "edited", flags, prelude=doubled)
    for key in ("loss", "grad_norm", "valid_loss"):
        assert metrics(tmp_path / "edited", key)[0][key] == pytest.approx(2 * metrics(tmp_path / "plain", key)[0][key])


def kept_epochs(folder):
    return {int(path.parent.name[-4:]): path.read_bytes() for path in folder.glob("epochs/*/model.safetensors")}


def test_no_epoch_is_deleted_for_a_score_by_another_metric(assets, tmp_path):
    job, flags = Job("t5", assets), "--global_batch_size 37 --save_top_k 1 --resume --warmup 0 --dropout 0"
    job.run(tmp_path, flags, "--max_steps", 2)
    earlier, best = kept_epochs(tmp_path), (tmp_path / "best/model.safetensors").read_bytes()
    job.run(tmp_path, flags, "--max_steps", 4, "--max_valid_samples", 3)
    assert kept_epochs(tmp_path).keys() == {2, 4} and kept_epochs(tmp_path)[2] == earlier[2]
    assert (tmp_path / "best_earlier_1/model.safetensors").read_bytes() == best


def test_a_run_that_goes_back_keeps_the_later_epochs(assets, tmp_path):
    job, flags = Job("t5", assets), "--global_batch_size 37 --save_top_k 1 --resume --warmup 0 --dropout 0"
    job.start(tmp_path, flags, "--save_steps", 2, prelude=at_step(4, KILL)).is_killed()
    earlier = kept_epochs(tmp_path)
    job.run(tmp_path, flags, "--max_steps", 3, "--lr", 30)  # this time the third epoch is a bad one
    assert kept_epochs(tmp_path) == earlier and earlier.keys() == {3}


def test_data_dir_is_joined_once_and_derived_flags_are_not_stored(assets, tmp_path, monkeypatch):
    def started(*argv):
        cfg = stored_flags.restore(common.parse_flags(t5_span.Config, "", ["--output_dir", str(tmp_path), *argv]))
        t5_span.check_flags(cfg)
        stored_flags.remember(cfg)
        return cfg

    monkeypatch.chdir(assets.parent)
    started("--data_dir", assets.name, "--train_data", "mixed_train.txt", "--valid_data", "mixed_valid.txt")
    monkeypatch.chdir(tmp_path)
    cfg = started("--resume", "--monitor", "valid_accuracy")
    assert cfg.train_data + cfg.valid_data == [str(assets / f"mixed_{split}.txt") for split in ("train", "valid")]
    assert t5_span.pick_metric(cfg, None).mode == "max" and cfg.mode is None


@pytest.mark.parametrize(
    ("rank_0", "rank_1", "status"),
    [
        ("os.kill(os.getppid(), signal.SIGUSR1); time.sleep(60)", "pass", 0),
        ("os.kill(os.getppid(), signal.SIGTERM); time.sleep(60)", "pass", 0),
        ("sys.exit(2)", "time.sleep(60)", 2),
        ("time.sleep(60)", "os.kill(os.getpid(), signal.SIGKILL)", 137),
    ],
)
def test_the_launcher_passes_a_stop_on_and_leaves_with_the_first_failure(rank_0, rank_1, status, tmp_path):
    lines = ["import os, signal, sys, time", "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))"]
    (tmp_path / "rank.py").write_text("\n".join([*lines, f"exec({[rank_0, rank_1]!r}[int(os.environ['RANK'])])"]))
    prelude = f"import t5_span; t5_span.__file__ = {str(tmp_path / 'rank.py')!r}; t5_span.launch(2)"
    assert Ranks("t5_span.py", [], prelude=prelude).wait(30).status == status
