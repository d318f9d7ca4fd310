"""`headrace produce`."""

from pathlib import Path
from typing import Annotated

import typer

from headrace.text import counted, printable


def produce(
    config: Annotated[Path, typer.Argument(help="The YAML config file.", show_default=False)],
    topic: Annotated[str, typer.Argument(help="One of the config's topics.", show_default=False)],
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
