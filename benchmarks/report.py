"""Prints results as the Markdown that docs/performance.md holds."""

from collections.abc import Iterable, Mapping

from benchmarks.measure import Figure, Result, ratio


def print_results(title: str, results: Mapping[str, Result], *, memory: bool = False) -> None:
    """The first contender is the one that the others are compared with."""
    ours = next(iter(results))
    print(f"\n### {title}\n")
    header = ["", "Records/s", "Records/CPU-s", *(["Peak memory"] * memory), f"{ours} ÷ it, per CPU-s"]
    rows = [
        [
            name,
            _figure(result.per_second),
            _figure(result.per_cpu_second),
            *([f"{result.peak_bytes / 2**20:,.0f} MiB"] * memory),
            "" if name == ours else f"{ratio(results, ours, name):.2f}",
        ]
        for name, result in results.items()
    ]
    print_table(header, rows)


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |", flush=True)


def print_goal(goal: str, measured: float, least: float) -> None:
    print(
        f"\n{'Met' if measured >= least else 'MISSED'}: {goal} is {measured:.2f}, for a goal of {least:.3g}."
    )


def _figure(figure: Figure) -> str:
    return f"{float(f'{figure.median:.3g}'):,.0f} ±{figure.spread / 2:.0%}"
