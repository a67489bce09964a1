"""bench/gpu_report.py, rehearsed on a CPU."""

import sys

from launcher import finish, shell


def test_the_report_goes_on_after_a_part_that_fails_or_hangs():
    program = """
import sys
sys.path.insert(0, "bench")
import gpu_report
gpu_report.PARTS["tests"] = (1, ["-c", "raise OSError('planted')"])
gpu_report.PARTS["spans"] = (0.002, ["-c", "import time; print('so far'); time.sleep(99)"])
try:
    gpu_report.main()
except SystemExit as leaving:
    print("status", leaving.code)
"""
    report = finish(shell([sys.executable, "-c", program, "--tiny", "--minutes", 4, "tests", "spans", "pixels"]))
    assert "tests FAILED with status 1" in report and "OSError: planted" in report
    assert "spans FAILED to end in its time" in report and "so far" in report
    assert report.endswith("Failed: tests, spans\nstatus 1\n")
    plain, columns = (line.split(" | ") for line in report.splitlines() if line.startswith("| latent_gpt2.py"))
    assert 50 < int(plain[5]) < int(columns[5])  # operations a step
