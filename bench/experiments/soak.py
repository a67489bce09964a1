"""Kill each trainer 25 times at random instants, resume it, and compare its bits with an unbroken run's.

It runs the real scripts on two ranks with the tests' tiny models, and saves in every other step. A fifth of the
kills fall in start-up, and a fifth wait for a save to begin.
"""

import random
import signal
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT), str(ROOT / "tests/support")]
import launcher  # noqa: E402
import tiny  # noqa: E402

KILLS, STEPS = 25, 150


def soak(name: str, scratch: Path, rng: random.Random) -> None:
    job, broken, in_write = tiny.Job(name, scratch), scratch / f"{name}-broken", 0
    flags = f"--resume --max_steps {STEPS} --save_steps 2 --eval_steps 20" + " --dropout_mode agd" * (name == "gpt2")
    start = time.monotonic()
    job.run(scratch / f"{name}-whole", flags, ranks=2)
    step_seconds = (time.monotonic() - start) / STEPS
    for kill in range(KILLS):
        running = job.start(broken, flags, "--cache_dir", scratch / f"{name}-cache", ranks=2)
        if kill % 5:  # the others fall in start-up: tokenising, loading, cutting back the log
            launcher.wait_until(lambda running=running: f"/{STEPS} " in running.out)
        time.sleep(rng.uniform(0, 4 * step_seconds if kill % 5 else 0.6))
        while kill % 5 == 1 and running.running and not any(broken.glob("checkpoints/.*.partial")):
            time.sleep(0.001)  # a save is over too soon for chance alone to hit it
        running.send(signal.SIGKILL)
        running.is_killed()
        in_write += kill % 5 > 0 and any(broken.rglob(".*.partial"))
    reached = len(launcher.metrics(broken))
    job.run(broken, flags, ranks=2)
    launcher.assert_same_bits(scratch / f"{name}-whole", broken)
    print(
        f"{job.script}: {KILLS} kills up to step {reached} of {STEPS}, {in_write} left a half-written folder; same bits"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        tiny.build(Path(scratch))
        for name in tiny.JOBS:
            soak(name, Path(scratch), random.Random(name))


if __name__ == "__main__":
    main()
