"""`headrace inspect`."""

from typing import Annotated

import typer


def inspect(
    dataset: Annotated[str, typer.Argument(help="One topic's folder or URL, such as dataset/car-sensors.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show a dataset's counts, offsets, feature statistics, sample rows and dead letters."""
    from headrace.cli.inspection.render import show
    from headrace.cli.inspection.report import build_report
    from headrace.shards.dataset import Dataset

    report = build_report(Dataset(dataset))
    if as_json:
        typer.echo(report.to_json())
    else:
        show(report)
