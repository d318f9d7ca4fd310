"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

import logging
import shlex
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.errors import ConfigError, HeadraceError
from headrace.text import byte_size, counted, printable

if TYPE_CHECKING:
    from headrace.config import Config
    from headrace.shards.verify import VerifyResult

_FAILED, _WRONG_USAGE, _DRIFTED = 1, 2, 3  # Exit codes.
_DRIFT_THRESHOLD = 0.1

ConfigArg = Annotated[Path, typer.Argument(help="The YAML config file.", show_default=False)]
DatasetArg = Annotated[str, typer.Argument(help="A dataset's folder or URL, such as dataset/car-sensors.")]


def demo(
    forever: Annotated[
        bool, typer.Option("--forever", help="Keep going until Ctrl-C, with a live status page.")
    ] = False,
    output: Annotated[
        Path, typer.Option("--output", metavar="FOLDER", help="Each run writes to a new folder in this one.")
    ] = Path("headrace-demo"),
    send_to: Annotated[
        Path | None,
        typer.Option(
            "--send-to", metavar="CONFIG", help="Only send the messages, to this config's first topic."
        ),
    ] = None,
    clicks: Annotated[
        bool, typer.Option("--clicks", help="Join clicks to impressions, then train and serve a model.")
    ] = False,
) -> None:
    """Run everything on an embedded broker, with no set-up."""
    if clicks and (forever or send_to):
        raise ConfigError("--clicks cannot be used with --forever or --send-to")
    stop = threading.Event()
    if forever:
        _stop_on_signals(stop.set)
    if clicks:
        from headrace.demo.clicks.run import run_clicks_demo

        run_clicks_demo(output, typer.echo)
    elif send_to is None:
        from headrace.demo.run import run_demo

        run_demo(output, stop if forever else None, typer.echo)
    else:
        _send_demo_messages(send_to, forever, stop)


def _send_demo_messages(config_path: Path, forever: bool, stop: threading.Event) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from headrace.config import load_config
    from headrace.demo.feed import feed, first_topic
    from headrace.demo.telemetry import MESSAGES

    config = load_config(config_path)
    # On a thread, so that the signal handler never needs a lock that its own thread holds.
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(feed, config, None if forever else MESSAGES, stop).result()
    typer.echo(f"Sent {counted(sent, 'message')} to {first_topic(config)}.")


def init(
    topic: Annotated[
        list[str], typer.Argument(help='Topics, or globs in quotes, such as "shop.*".', show_default=False)
    ],
    broker: Annotated[
        str, typer.Option("--broker", metavar="ADDRESS", help="A broker's host:port.", show_default=False)
    ],
    registry: Annotated[
        str | None, typer.Option("--registry", metavar="URL", help="The schema registry, if there is one.")
    ] = None,
    output: Annotated[
        Path, typer.Option("--output", metavar="FILE", help="The config to write. It must not exist.")
    ] = Path("headrace.yaml"),
) -> None:
    """Sample the topics, and write a config that reads them."""
    from headrace.cli.display import show_findings
    from headrace.init.draft import CREDENTIALS_VARIABLE, Draft

    draft = Draft(topic, broker, registry, output)
    logging.getLogger("headrace.decode").setLevel(logging.ERROR)  # Its warnings come as findings.
    failures = show_findings(draft.examine())
    typer.echo(printable(f"Wrote {', '.join(map(str, draft.save()))}."))
    typer.echo("\nSee to the lines marked TODO, and then:" if failures else "\nNext:")
    if draft.lacks_credentials:
        typer.echo(f"  export {CREDENTIALS_VARIABLE}=USER:PASSWORD  # The config holds no secret.")
    config = printable(shlex.quote(f"./{output}" if str(output).startswith("-") else str(output)))
    typer.echo(f"  headrace check {config}" if failures else f"  headrace run {config} --until-end")
    if failures:
        raise typer.Exit(_FAILED)


def run(
    config: ConfigArg,
    until_end: Annotated[
        bool, typer.Option("--until-end", help="Exit once all that the topics hold now is committed.")
    ] = False,
) -> None:
    """Ingest the topics into TFRecord or Parquet shards."""
    from headrace.config import load_config

    settings = load_config(config)
    settings.required_output()
    try:
        _ingest(settings, until_end)
    except HeadraceError as error:
        if settings.log.format != "json":
            raise
        # A log collector would drop a line of plain text.
        logging.getLogger("headrace.cli.run").error("%s", error)
        raise typer.Exit(exit_code(error)) from None


def _ingest(settings: "Config", until_end: bool) -> None:
    from headrace.ingest.service import Service
    from headrace.monitor.logs import configure_logging

    service = Service(settings, until_end=until_end)
    _stop_on_signals(service.stop)
    shows_progress = until_end and settings.log.format == "text" and sys.stderr.isatty()
    with _progress_bar() if shows_progress else nullcontext() as on_progress:
        configure_logging(settings.log)  # After the bar starts, so that log lines print above it.
        reached_end = service.run(on_progress)
    if until_end and not reached_end:
        raise HeadraceError("stopped before the end. What was read is committed; run again for the rest")


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.completed:,} offsets"),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda read, total: bar.update(task, completed=read, total=total)


def check(config: ConfigArg) -> None:
    """Test the config, broker, registry and store, and show each topic's features with sample values."""
    from headrace.config import load_config

    settings = load_config(config)

    from headrace.check.services import check_all
    from headrace.cli.display import show_findings

    logging.getLogger("headrace.decode").setLevel(logging.ERROR)  # Its warnings come as findings.
    if failures := show_findings(check_all(settings)):
        raise typer.Exit(_WRONG_USAGE if any(each.is_config_mistake for each in failures) else _FAILED)


def produce(
    config: ConfigArg,
    topic: Annotated[
        str,
        typer.Argument(help="One of the config's topics, or one that a glob matches.", show_default=False),
    ],
    files: Annotated[
        list[Path], typer.Argument(help="Avro containers, JSON Lines, .pb or .cpb files.", show_default=False)
    ],
    key: Annotated[
        str | None, typer.Option("--key", metavar="FIELD", help="Take each message's key from this field.")
    ] = None,
) -> None:
    """Send files to a topic, in that topic's format and framing."""
    from headrace.config import load_config
    from headrace.produce.send import send_files

    sent = send_files(load_config(config), topic, files, key)
    for path in sent.empty_files:
        typer.echo(printable(f"warning: {path} holds no records"), err=True)
    typer.echo(f"Sent {counted(sent.records, 'record')} to {topic}.")
    if sent.in_chunks:
        typer.echo(f"Too large for one message, and sent in chunks: {counted(sent.in_chunks, 'record')}.")


def inspect(
    dataset: DatasetArg,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show a dataset's counts, offsets, feature statistics, sample rows and dead letters."""
    from headrace.cli.display import to_json, working
    from headrace.cli.inspect_display import show_report
    from headrace.cli.inspect_report import build_report
    from headrace.shards.dataset import Dataset

    with working("Sampling the dataset"):
        report = build_report(Dataset(dataset))
    if as_json:
        typer.echo(to_json(report))
    else:
        show_report(report)


def drift(
    dataset: DatasetArg,
    baseline: Annotated[
        Path, typer.Argument(help="The output of an earlier `inspect --json`.", show_default=False)
    ],
    last: Annotated[
        str | None,
        typer.Option("--last", metavar="DURATION", help="Only the rows of this long before now, such as 1d."),
    ] = None,
    threshold: Annotated[
        float,
        typer.Option("--threshold", metavar="X", help="The distance, from 0 to 1, above which it is drift."),
    ] = _DRIFT_THRESHOLD,
    ignore: Annotated[
        list[str] | None,
        typer.Option("--ignore", metavar="FEATURE", help="Leave out a feature, or a glob. May be repeated."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Compare a dataset with a baseline. Exits with 3 if a feature has drifted."""
    from headrace.cli.display import to_json, working
    from headrace.cli.drift_display import show_drift
    from headrace.drift.baseline import read_baseline
    from headrace.drift.compare import compare, start_of_last
    from headrace.shards.dataset import Dataset

    if not 0 <= threshold < 1:
        raise ConfigError(
            f"--threshold: expected a distance from 0 to under 1, such as 0.1, not {threshold:g}"
        )
    start_ms, saved = None if last is None else start_of_last(last), read_baseline(baseline)
    with working("Sampling the dataset"):
        report = compare(Dataset(dataset), saved, threshold, start_ms, ignore or ())
    if as_json:
        typer.echo(to_json(report))
    else:
        show_drift(report)
    if report.drifted:
        raise typer.Exit(_DRIFTED)


def verify(dataset: DatasetArg) -> None:
    """Check every shard against the log. Exits with 1 on any mismatch. Writers may go on meanwhile."""
    from rich.console import Console

    from headrace.shards.stores.location import open_store
    from headrace.shards.verify import verify as verify_store

    with Console(stderr=True).status("Reading the log") as status:
        result = verify_store(open_store(dataset), lambda so_far: status.update(_verify_totals(so_far)))
    for line in [
        *result.problems,
        f"Sound: {_verify_totals(result)}",
        *_change_notes(result),
        *_verify_notes(result),
    ]:
        typer.echo(printable(line))
    if result.problems:
        typer.echo(f"Found {counted(len(result.problems), 'problem')}.")
        raise typer.Exit(_FAILED)
    typer.echo("The dataset matches its log.")


def _verify_totals(result: "VerifyResult") -> str:
    return (
        f"{counted(result.records, 'record')} in {counted(result.shards, 'shard')} and "
        f"{counted(result.dead_letters, 'dead letter')} ({byte_size(result.size_bytes)}), "
        f"from {counted(result.partitions, 'partition')}"
    )


def _change_notes(result: "VerifyResult") -> Iterator[str]:
    if result.changes:
        yield f"Changes: {result.changes:,}, which retired {counted(result.retired, 'file')}"
    if result.totals.replayed_rows:
        yield f"Replayed: {counted(result.totals.replayed_rows, 'record')}"
    for title, removed in {"Erased": result.totals.erased, "Past `retain`": result.totals.expired}.items():
        if (rows := sum(removed.rows.values())) or removed.dead_letters:
            yield f"{title}: {counted(rows, 'row')} and {counted(removed.dead_letters, 'dead letter')}"
    if result.is_change_unfinished:
        yield "The last change is still moving its files. If it was killed, run it again"


def _verify_notes(result: "VerifyResult") -> list[str]:
    notes = [
        (result.expired, "Expired: {}", "file"),
        (result.unpublished, "Committed, and waiting for a writer to publish: {}", "file"),
        (result.lost_offsets, "Deleted by Kafka before they were read: {}", "offset"),
    ]
    rewinds = [
        f"Rewound: Kafka truncated partition {each.partition}, and reading went from offset "
        f"{each.rewound_from} to {each.next_offset}. The rows that Kafka lost are still in the dataset"
        for each in result.rewinds
    ]
    return [text.format(counted(count, noun)) for count, text, noun in notes if count] + rewinds


def _stop_on_signals(stop: Callable[[], None]) -> None:
    """Call `stop` on Ctrl-C or SIGTERM."""

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C does not wait.
        stop()

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)


def exit_code(error: HeadraceError) -> int:
    return _WRONG_USAGE if isinstance(error, ConfigError) else _FAILED
