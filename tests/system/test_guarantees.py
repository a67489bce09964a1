"""What all four trainers promise, through the real scripts on real ranks."""

import json
import math
import shutil

import pytest
import torch
from launcher import ROOT, Ranks, assert_same_bits, checkpoint, gradient, metrics
from tiny import KILL, Job, adamw, at_step

VARIANTS = {
    "grad_cache": ("grad_cache", ""),
    "gpt2-random": ("gpt2", ""),
    "gpt2-agd": ("gpt2", "--dropout_mode agd"),
    "gpt2-agd-muon": ("gpt2", "--dropout_mode agd --optimizer muon --gen_steps 1 --gradient_checkpointing"),
    "t5": ("t5", "--save_top_k 1 --global_batch_size 16"),
    "t5-fsdp": ("t5", "--strategy fsdp"),
    "pixels": ("pixels", "--head plain --best_save_freq 3 --mp_workers 2"),
    "pixels-mixture": ("pixels", "--binary --monospace --head mixture --templates 16"),
    "pixels-columns": ("pixels", "--head columns --optim muon --gradient_checkpointing"),
    "pixels-coder": ("pixels", "--stage 0 --monospace"),
}
THREE_RANKS = ("grad_cache", "gpt2-agd", "t5", "pixels")


def exact_flags(job):
    return "--dropout 0" + adamw(job)


def assert_close_rows(got, expected):
    for row, expected_row in zip(got, expected, strict=True):
        numbers = {key: value for key, value in expected_row.items() if not isinstance(value, str)}
        assert {key: row[key] for key in numbers} == pytest.approx(numbers, rel=2e-3, abs=1e-6)


def test_layout_changes_neither_gradient_nor_validation(job, tmp_path):
    size = "--chunk_sizes" if job.name == "grad_cache" else "--micro_batch_size"
    for ranks, piece in ((1, 7), (2, 3), (3, 1)):
        job.run(
            tmp_path / str(ranks), f"{exact_flags(job)} --max_steps 1 --max_grad_norm 0 {size} {piece}", ranks=ranks
        )
    whole = gradient(tmp_path / "1")
    for ranks in "23":
        assert (gradient(tmp_path / ranks) - whole).norm() < 1e-5 * whole.norm()
        assert_close_rows(metrics(tmp_path / ranks, "step"), metrics(tmp_path / "1", "step"))


def test_a_batch_smaller_than_the_number_of_ranks(job, tmp_path):
    for ranks in (1, 3):
        job.run(tmp_path / str(ranks), f"{exact_flags(job)} --global_batch_size 1 --max_steps 3", ranks=ranks)
    assert_close_rows(metrics(tmp_path / "3"), metrics(tmp_path / "1"))


@pytest.mark.parametrize("variant", VARIANTS)
def test_kill_and_resume_ends_in_the_same_bits(variant, assets, tmp_path):
    name, flags = VARIANTS[variant]
    job, flags = Job(name, assets), f"{flags} --save_steps 2 --eval_steps 3 --resume"
    ranks = 3 if variant in THREE_RANKS else 2 if variant == "t5-fsdp" else 1  # three make the order of a sum matter
    job.run(tmp_path / "whole", flags, ranks=ranks)
    job.start(tmp_path / "broken", flags, ranks=ranks, prelude=at_step(4, KILL)).is_killed()
    assert "resumed from" in job.run(tmp_path / "broken", flags, ranks=ranks).out
    assert_same_bits(tmp_path / "whole", tmp_path / "broken")
    assert [row["step"] for row in metrics(tmp_path / "broken")] == [1, 2, 3, 4, 5, 6]


def test_a_run_saved_on_two_ranks_continues_on_one_and_three(job, tmp_path):
    flags = f"{exact_flags(job)} --save_steps 3 --resume"
    job.run(tmp_path / "whole", flags, ranks=2)
    job.start(tmp_path / "1", flags, ranks=2, prelude=at_step(4, KILL)).is_killed()
    shutil.copytree(tmp_path / "1", tmp_path / "3")
    for ranks in (1, 3):
        assert "resumed from" in job.run(tmp_path / str(ranks), flags, ranks=ranks).out
        assert_close_rows(metrics(tmp_path / str(ranks)), metrics(tmp_path / "whole"))


def test_evaluating_logging_and_saving_do_not_alter_training(job, tmp_path):
    job.run(tmp_path / "quiet", "--log_steps 0 --eval_steps 0 --save_steps 0")
    job.run(tmp_path / "busy", "--eval_steps 1 --save_steps 1 --keep_checkpoints 2")
    torch.testing.assert_close(*(checkpoint(tmp_path / name)["model"] for name in ("quiet", "busy")), rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.glob("busy/checkpoints/*")) == ["step_000005", "step_000006"]
    assert [row["step"] for row in metrics(tmp_path / "quiet", "valid_loss")] == [0, 6]


def test_gradient_checkpointing_changes_nothing(job, tmp_path):
    flags = "--max_steps 2" + " --dropout_mode agd" * (job.name == "gpt2")
    job.run(tmp_path / "plain", flags)
    job.run(tmp_path / "recomputed", flags, "--gradient_checkpointing")
    assert_close_rows(metrics(tmp_path / "recomputed"), metrics(tmp_path / "plain"))


def test_ranks_hold_equal_weights_and_never_share_dropout(job, tmp_path):
    probe = f"""
import torch
from trainer_io.checkpoints import Checkpoints
save, masks = Checkpoints.save, set()
def record(module, inputs, output):
    if type(module).__name__.endswith("Dropout") and output.numel() >= 64 and not output.equal(inputs[0]):
        masks.add(tuple((output.flatten()[:64] == 0).tolist()))  # equal seeds give equal starts, whatever the shapes
torch.nn.modules.module.register_module_forward_hook(record)
def probed(self, *arguments):
    torch.save([self.model.state_dict(), list(masks)], f"{tmp_path}/rank{{rank}}.pt")
    save(self, *arguments)
Checkpoints.save = probed
"""
    job = Job(job.name, job.model.parent, valid=False)
    flags = "--dropout 0.5" + " --dropout_mode agd --gen_steps 1" * (job.name == "gpt2")
    job.run(tmp_path, flags, ranks=2, prelude=probe)
    (weights, masks), (other_weights, other_masks) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
    assert min(len(masks), len(other_masks)) > 20 and not set(masks) & set(other_masks)


def test_it_learns_in_bf16_and_leaves_what_is_documented(job, tmp_path):
    result = job.run(tmp_path, "--precision bf16 --max_steps 30 --lr 5e-3 --warmup 3 --valid_data", job.train)
    first, last = metrics(tmp_path, "valid_loss")
    assert last["valid_loss"] < first["valid_loss"]
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert {"step", "loss", "grad_norm", "lr", "samples_per_s", "peak_memory_mb"} <= set(rows[1])
    assert rows[1]["lr"] == pytest.approx(5e-3 / 3)
    assert json.loads((tmp_path / "run.json").read_text())["format"] == 4
    assert all(w.dtype == torch.float32 for w in checkpoint(tmp_path)["model"].values())
    assert (tmp_path / "best/model.safetensors").exists()
    assert "1 x cpu, bfloat16, global batch 7, 30 steps" in result.out
    assert str(tmp_path / "final") in result.out.splitlines()[-1]
    assert result.err == ""


def test_loss_scaling_skips_an_overflow_and_changes_no_gradient(job, tmp_path):
    """The scaler of fp16, switched on over fp32 arithmetic, since fp16 itself needs a GPU."""
    if job.name == "t5":
        job.start(tmp_path, "--precision fp16").refuses("fp16", "overflow")
        return
    scaled = """
import torch
Scaler = torch.amp.GradScaler
torch.amp.GradScaler = lambda device, enabled: Scaler(device, init_scale={}, backoff_factor=2.0**-100)
"""
    flags = "--max_steps 2" + " --dropout_mode agd" * (job.name == "gpt2") + adamw(job)
    job.run(tmp_path / "plain", flags)
    job.run(tmp_path / "scaled", flags, ranks=1, prelude=scaled.format(1024.0))
    torch.testing.assert_close(gradient(tmp_path / "scaled"), gradient(tmp_path / "plain"))
    poison = "torch.Tensor.backward = lambda t, g=None, b=torch.Tensor.backward: b(t * (1e99 if common.ON else 1), g)"
    prelude = scaled.format(2.0**110) + at_step(2, "common.ON = False") + f"common.ON = rank == 1\n{poison}"
    job.run(tmp_path / "skipped", flags, ranks=2, prelude=prelude)
    assert [row["grad_norm"] is None for row in metrics(tmp_path / "skipped")] == [True, False]
    assert math.isfinite(gradient(tmp_path / "skipped").norm())


def test_resume_refuses_changes_and_a_finished_run_is_left_alone(job, tmp_path):
    job.run(tmp_path / "run")
    before = metrics(tmp_path / "run", "step")
    job.start(tmp_path / "run").refuses("--output_dir", "--resume")
    job.start(tmp_path / "run", "--resume --seed 1").refuses("--seed")
    job.start(tmp_path / "run", "--resume --global_batch_size 8").refuses("--global_batch_size")
    job.start(tmp_path / "run", "--resume --config_overrides vocab_size=999").refuses("--config_overrides")
    own = {"grad_cache": ["--query_prefix red"], "gpt2": ["--optimizer muon"], "pixels": ["--templates 9"]}
    for change in own.get(job.name, ["--optimizer adamw", "--mean_span_length 1"]):
        job.start(tmp_path / "run", f"--resume {change}").refuses(change.split()[0])
    moved = tmp_path / job.train.name
    moved.write_bytes(job.train.read_bytes())
    assert "step 6/6" not in job.run(tmp_path / "run", "--resume --train_data", moved).out
    assert metrics(tmp_path / "run", "step") == before
    moved.write_bytes(job.train.read_bytes().replace(b"cat", b"dog"))
    job.start(tmp_path / "run", "--resume --train_data", moved).refuses("--train_data")


@pytest.mark.parametrize("job", ["gpt2"], indirect=True)
def test_a_trained_model_whose_checkpoints_are_gone_is_not_trained_over(job, tmp_path):
    job.run(tmp_path, "--max_steps 0")
    job.start(tmp_path, "--resume", prelude=at_step(2, KILL)).is_killed()
    job.run(tmp_path, "--resume --max_steps 1")
    shutil.rmtree(tmp_path / "checkpoints")
    job.start(tmp_path, "--resume").refuses("--output_dir", "trained model")
    assert len(metrics(tmp_path)) == 1


def test_zero_steps_evaluates_a_checkpoint(job, tmp_path):
    job.run(tmp_path, "--max_steps 2")
    job.run(tmp_path, "--resume --max_steps 4 --valid_data", job.train)
    job.run(tmp_path, "--resume --max_steps 0 --valid_data", job.train)
    *_, at_the_end, again = metrics(tmp_path, "valid_loss")
    assert at_the_end == again and again["step"] == 4


def test_zero_steps_only_evaluates(job, tmp_path):
    job.run(tmp_path, "--max_steps 0")
    assert [row["step"] for row in metrics(tmp_path, "step")] == [0]
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    "flags",
    ["--lr -1", "--lr nan", "--bogus 1", "--encoding x", "--train_data nowhere", "--model_name_or_path no/such"],
)
@pytest.mark.parametrize("job", ["grad_cache", "pixels"], indirect=True)
def test_bad_flags_get_one_line(job, flags, tmp_path):
    job.start(tmp_path, flags).refuses(flags.split()[0])


def test_bad_data_gets_one_line_from_several_ranks(job, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"query": "a", "pos": "b", "text": "c"}\n\n{"query": \n')
    late = "import time\ntime.sleep(0.5 * (rank == 0))"  # the other rank meets the fault first, under the cache's lock
    job.start(tmp_path, "--train_data", tmp_path / "bad.jsonl", ranks=2, prelude=late).refuses("bad.jsonl:3")


def test_a_cap_on_validation_takes_the_same_examples(job, tmp_path):
    flags = "--max_steps 1 --lr 0 --resume --max_valid_samples"
    job.run(tmp_path / "1", flags, 3)
    job.run(tmp_path / "2", flags, 3, ranks=2)
    assert "best_earlier_1" in job.run(tmp_path / "1", flags, 0, "--max_steps", 2).out
    (first, second, uncapped), (other, _) = (
        [r["valid_loss"] for r in metrics(tmp_path / n, "valid_loss")] for n in "12"
    )
    assert first == second == pytest.approx(other, rel=1e-5) and first != pytest.approx(uncapped, rel=1e-5)


def test_the_built_in_sample_has_its_own_validation_split(job, tmp_path):
    del job.flags[2:4], job.flags[4:6]
    assert "--train_data" not in job.flags and "--valid_data" not in job.flags
    flags = "--max_unk_share 1" if job.name == "t5" else ""
    out = job.run(tmp_path, f"--max_steps 0 --max_valid_samples 8 {flags}").out
    assert "built-in sample" in out and "valid_loss" in out


def test_a_program_that_calls_main_gets_its_process_back(job, tmp_path):
    """After a refusal it can call again. The collector skips its objects during the run, and only then."""
    argv = list(map(str, job.argv(tmp_path / "run", "--max_steps 1")))
    (tmp_path / "caller.py").write_text(f"""
import gc, signal, sys, weakref
sys.path.insert(0, {str(ROOT)!r})
import common, {job.script.removesuffix(".py")} as trainer
signal.signal(signal.SIGUSR1, lambda *_: None)
handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
before, mine, seen = handlers(), common.Flags(), []
mine.itself = mine
common.seed_step = lambda *_: seen.append(any(thing is mine for thing in gc.get_objects()))
sys.argv[1:] = {argv!r}
trainer.main()
try:
    trainer.main()  # the folder holds a run
except SystemExit:
    print("refused; joined:", common.dist.is_initialized())
sys.argv += ["--output_dir", __file__ + ".again"]
trainer.main()
mine = weakref.ref(mine)
gc.collect()
print(seen, mine(), handlers() == before)
""")
    out = Ranks("caller.py", [], root=tmp_path).succeeds().out
    assert "refused; joined: True" in out and out.endswith("[False, False] None True\n"), out


def test_a_batch_that_is_larger_than_the_data_is_announced(assets, tmp_path):
    out = Job("t5", assets, valid=False).run(tmp_path, "--global_batch_size 99 --max_steps 1").out
    assert "larger than the data set" in out
