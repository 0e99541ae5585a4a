"""The command's entry point."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import gemmsmith as gs
from gemmsmith.cli import accuracy, bench, explain, installation, tune
from gemmsmith.core.errors import Error

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(installation.info)
app.command()(bench.bench)
app.command()(explain.explain)
app.command()(tune.tune)
app.command()(accuracy.accuracy)
app.command()(installation.selftest)
app.add_typer(installation.app, name="cache")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"gemmsmith {gs.__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Matrix multiplication for Python, and the tile language its kernels are written in."""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="gemmsmith")
    except Error as error:
        print(f"gemmsmith: {error}", file=sys.stderr)
        sys.exit(2)
