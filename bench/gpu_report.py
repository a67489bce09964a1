"""Ten minutes on a GPU, with no network: memory, the CUDA tests and the benchmark tables, as Markdown for a bug report.

python bench/gpu_report.py | tee report.md
python bench/gpu_report.py --tiny    # a rehearsal on tiny models, which is all that a CPU has time for
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORKERS = ["-n", "auto", "--maxprocesses", "8"] if importlib.util.find_spec("xdist") else []
HAS_GPU = "import sys, common; common.require(common.pick_device().type == 'cuda', sys.argv[1])"
NO_GPU = "torch sees no GPU; install a CUDA build of it (docs/scale.md), or rehearse on the CPU with --tiny"
CUDA_TESTS = "tests/system/test_cuda.py"
PYTEST = ["-m", "pytest", CUDA_TESTS, "-v", "--tb=short", "--no-header", "-p", "no:cacheprovider", *WORKERS]
# name: (its part of the time, Python's arguments). What compiles comes last, since its time is the least certain.
PARTS = {
    "memory": (1.0, ["bench/memory/one_gpu.py"]),
    "tests": (1.3, [*PYTEST, "-k", "not compile"]),
    "retrieval": (1.0, ["bench/compare.py", "retrieval", "--operations"]),
    "spans": (1.0, ["bench/compare.py", "spans", "--operations"]),
    "pixels": (0.5, ["bench/compare.py", "pixels", "--operations"]),
    "pretraining": (2.7, ["bench/compare.py", "pretraining", "--compile"]),
    "compiled_tests": (2.0, [*PYTEST, "-k", "compile"]),
}


def machine() -> list[str]:
    lines = [f"Python {platform.python_version()} on {platform.platform()}, {os.cpu_count()} cores"]
    for name in ("torch", "triton", "transformers", "sentence-transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            lines.append(f"{name} {importlib.metadata.version(name)}")
    questions = {
        "commit": ["git", "describe", "--always", "--dirty"],
        "GPU": ["nvidia-smi", "--query-gpu=name,driver_version,memory.total,memory.used", "--format=csv"],
    }
    for label, command in questions.items():
        if shutil.which(command[0]):
            answer = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
            lines.append(f"{label}: {'; '.join((answer.stdout or answer.stderr).splitlines())}")
    return lines


def run(arguments: list[str], seconds: float, env: dict[str, str]) -> str:
    """Show a part's output as it comes, and return how it failed, if it did. None of it stays to hold the GPU."""
    env = env | {"DEADLINE": str(time.time() + 0.8 * seconds)}  # so that a slow variant does not cost its table
    process = subprocess.Popen(
        [sys.executable, "-u", *arguments], cwd=ROOT, env=env, stderr=subprocess.STDOUT, start_new_session=True
    )
    try:
        status = process.wait(seconds)
        return f"FAILED with status {status}" if status else ""
    except subprocess.TimeoutExpired:
        return "FAILED to end in its time"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--minutes", type=float, default=9.5, help="for all parts together")
    parser.add_argument("--tiny", action="store_true", help="tiny models, whose figures mean nothing")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(PARTS)}")
    deadline = time.monotonic() + 60 * options.minutes
    env = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "WANDB_DISABLED": "true"}
    env["TINY"] = "1" if options.tiny else ""
    note = " (a rehearsal: models are tiny, and with no GPU its tests skip)" if options.tiny else ""
    print(f"# GPU report{note}\n")
    print(*(f"- {line}" for line in machine()), sep="\n", flush=True)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # as for Ctrl-C, so that `run` ends its part
    if not options.tiny and run(["-c", HAS_GPU, NO_GPU], 120, env):
        sys.exit(2)

    failed = []
    for index, name in enumerate(options.parts):
        share, arguments = PARTS[name]
        start, shares_left = time.monotonic(), sum(PARTS[later][0] for later in options.parts[index:])
        print(f"\n## {name}\n\n````", flush=True)
        failure = run(arguments, (deadline - start) * min(1, 1.5 * share / shares_left), env)  # it may run half over
        print(f"\n````\n\n{name} {failure or 'ran'}, after {time.monotonic() - start:.0f} s", flush=True)
        if failure:
            failed.append(name)
    print(f"\nFailed: {', '.join(failed)}" if failed else "\nEvery part ran.")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        print("\n````\n\nA signal cut this report short.")
        sys.exit(1)
