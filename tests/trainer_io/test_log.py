import json
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from launcher import metrics
from tiny import KILL, Job, at_step

import common
from trainer_io.log import Log


def wandb_env(folder, disabled="false"):
    places = {f"WANDB_{name}": str(folder) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")}
    return places | {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_PROJECT": "p",
        "WANDB_DISABLED": disabled,
    }


def wandb_rows(path):
    """The history in an offline run's file: a log of protocol buffers, in blocks of 32 KB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, payload, rows = path.read_bytes(), 7, b"", []
    while place + 7 <= len(data):
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        payload += data[place + 7 : place + 7 + size]
        place += 7 + size
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or the last part of one
            items = Record.FromString(payload).history.item
            rows += [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}] if items else []
            payload = b""
    return rows


def test_a_resumed_run_continues_in_both_trackers(assets, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    job, flags, env = Job("pixels", assets), "--report_to tensorboard --resume --monospace", wandb_env(tmp_path)
    job.run(tmp_path, flags, env=env, prelude=at_step(3, "os.kill(os.getpid(), signal.SIGTERM)"))
    out = job.run(tmp_path, flags, env=env).out
    assert "going on without" not in out and "samples or pictures" in out and "wandb project 'p'" in out
    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert [path.name for path in files] == [f"run-{json.loads((tmp_path / 'run.json').read_text())['id']}.wandb"] * 2
    rows, expected = [row for path in files for row in wandb_rows(path)], metrics(tmp_path, "step")
    assert [{key: row[key] for key in ours} for row, ours in zip(rows, expected, strict=True)] == expected
    assert len(list(tmp_path.glob("wandb/offline-run-*/files/media/images/*.png"))) == 2
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx([row["loss"] for row in metrics(tmp_path)])
    assert [event.step for event in board.Images("picture")] == [0, 6]


def test_tensorboard_forgets_the_steps_that_a_resume_repeats(job, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags, env = "--report_to tensorboard wandb --resume --save_steps 2", wandb_env(tmp_path, disabled="True")
    job.start(tmp_path, flags, env=env, prelude=at_step(4, KILL)).is_killed()
    job.run(tmp_path, flags, env=env)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]
    assert not (tmp_path / "wandb").exists()


def test_failing_trackers_do_not_stop_training(assets, tmp_path):
    broken = "import sys, torch.utils.tensorboard as t\nsys.modules['wandb'] = None\nt.SummaryWriter.add_scalar = None"
    out = (
        Job("gpt2", assets).run(tmp_path, "--report_to wandb tensorboard", prelude=broken, env=wandb_env(tmp_path)).out
    )
    assert out.count("going on without wandb") == out.count("going on without tensorboard") == 1
    assert len(metrics(tmp_path)) == 6


def test_the_speed_leaves_out_evaluations(world, tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("trainer_io.log.time", clock)
    log = Log(common.Flags(output_dir=str(tmp_path), global_batch_size=6, log_steps=3), world, 0, 4, None)
    for step in range(1, 5):
        clock.now += 2
        log.train(step, loss=1.0)
        clock.now += 100
        log.evaluation(step, {"valid_loss": 1.0})
    log.close()
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [row["samples_per_s"] for row in rows if "loss" in row] == [3, 3]


def test_tensors_are_logged_as_numbers(world, tmp_path):
    log = Log(common.Flags(output_dir=str(tmp_path), global_batch_size=1), world, 0, 1, None)
    log.train(1, loss=torch.tensor(0.5, requires_grad=True), rate=np.float32(0.25))
    log.evaluation(1, {"hits": torch.tensor(3)})
    log.close()
    assert metrics(tmp_path, "step") == [{"step": 1, "loss": 0.5, "rate": 0.25}, {"step": 1, "hits": 3}]


def test_the_log_leaves_a_process_group_that_is_not_ours(world, tmp_path):
    Log(common.Flags(output_dir=str(tmp_path)), world, 0, 1, None).close()
    assert dist.is_initialized()
