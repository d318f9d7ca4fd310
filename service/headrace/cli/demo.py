"""`headrace demo`."""

import threading
from pathlib import Path
from typing import Annotated

import typer

from headrace.cli.signals import stop_on_signals
from headrace.text import counted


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
) -> None:
    """Run everything on an embedded broker, with no set-up."""
    stop = threading.Event()
    if forever:
        stop_on_signals(stop.set)
    if send_to is None:
        _tour(output, stop if forever else None)
    else:
        _send(send_to, forever, stop)


def _tour(output: Path, stop: threading.Event | None) -> None:
    from headrace.demo.stage import new_folder, stage
    from headrace.demo.tour import Tour
    from headrace.monitor.logs import configure_logging

    folder = new_folder(output)
    with stage(folder) as config:
        configure_logging(config.log)
        tour = Tour(config, folder, typer.echo)
        if stop is not None:
            tour.ingest_until(stop)
        else:
            tour.ingest_once()
            tour.train()


def _send(config_path: Path, forever: bool, stop: threading.Event) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from headrace.config import load_config
    from headrace.demo.feed import feed
    from headrace.demo.telemetry import MESSAGES

    config = load_config(config_path)
    # On a thread, so that the signal handler never needs a lock that its own thread holds.
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(feed, config, None if forever else MESSAGES, stop).result()
    typer.echo(f"Sent {counted(sent, 'message')} to {next(iter(config.topics))}.")
