"""The tables that compare.py prints."""

import statistics

from bench.speed.timing import Job, Result
from bench.tables import figure, header, row, spread

SUMMARY_HEADER = header("Job", "Ours, a second", "MFU", "Fastest other", "Its time, against ours", "Our MB", "Its MB")


def ratios(result: Result, first: Result) -> list[float]:
    """Of the times, round by round, since the machine drifts."""
    return [mine / theirs for mine, theirs in zip(result.seconds, first.seconds, strict=False)]


def mfu(job: Job, result: Result, peak_flops: float) -> str:
    return f"{job.flops / statistics.median(result.seconds) / peak_flops:.0%}"


def table(job: Job, results: list[Result], peak_flops: float) -> str:
    """Every variant of one job."""
    columns = ["Time, against the first", "Peak MB", "MFU"]
    if any(result.operations for result in results):
        columns += ["Operations a step", "MFLOP an operation"]
    lines = [header(job.title, f"{job.unit}/s (min to max)", *columns)]
    for variant, result in zip(job.variants, results, strict=True):
        if result.error:
            lines.append(row(variant.label, f"FAILED: {result.error}"))
            continue
        speed = spread([job.units / seconds for seconds in result.seconds])
        cells = [speed, spread(ratios(result, results[0])), f"{result.peak_mb:,.0f}", mfu(job, result, peak_flops)]
        if result.operations:
            cells += [f"{result.operations:,}", figure(job.flops / result.operations / 1e6)]
        lines.append(row(variant.label, *cells))
    return "\n".join(lines)


def summary_row(job: Job, results: list[Result], peak_flops: float) -> str:
    """The first variant beside the fastest of the others."""
    if any(result.error for result in results):
        return row(job.title, "FAILED")
    first = results[0]
    best = min(range(1, len(results)), key=lambda index: statistics.median(ratios(results[index], first)))
    return row(
        job.title,
        f"{figure(job.units / statistics.median(first.seconds))} {job.unit}",
        mfu(job, first, peak_flops),
        job.variants[best].label,
        spread(ratios(results[best], first)),
        f"{first.peak_mb:,.0f}",
        f"{results[best].peak_mb:,.0f}",
    )
