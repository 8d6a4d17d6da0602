"""Checks on --out, made before any work is done."""

import re
import tempfile
from pathlib import Path

import typer

PREDICTIONS = re.compile(rb"[^\n]*,novelty,is_novel\n")
REPORT = re.compile(rb'<!doctype html>\n<meta name="generator" content="pyro-rfvi">')


def check_out(out: Path, *inputs: Path, force: bool = False, earlier: re.Pattern[bytes] | None = None) -> None:
    """Refuse a path that cannot be written, or that holds something which would be lost.

    :param earlier: how this command's own output begins, which it may replace unasked.
    """
    if problem := _problem(out, inputs, force, earlier):
        raise typer.BadParameter(problem, param_hint="--out")


def _problem(out: Path, inputs: tuple[Path, ...], force: bool, earlier: re.Pattern[bytes] | None) -> str | None:
    if not out.parent.is_dir():
        return f"The folder {out.parent} does not exist."
    if out.exists():
        if not out.is_file():
            return f"{out} is not a regular file: pass the name of one."
        if any(out.samefile(path) for path in inputs):
            return f"{out} is also an input: choose another name."
        with out.open("rb") as file:
            start = file.read(2**16)
        if start and not force and not (earlier and earlier.match(start)):
            return f"{out} exists: choose another name, or pass --force to replace it."
    try:
        tempfile.TemporaryFile(dir=out.resolve().parent).close()
    except OSError as error:
        return f"Cannot write in the folder {out.parent}: {error.strerror}."
    return None
