"""The parts of a Markdown table."""

import statistics


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def header(*titles: str) -> str:
    """The first column is aligned to the left, and the others, which hold figures, to the right."""
    return row(*titles) + "\n|---|" + "---:|" * (len(titles) - 1)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def spread(values: list[float]) -> str:
    return f"{figure(statistics.median(values))} ({figure(min(values))} to {figure(max(values))})" if values else ""
