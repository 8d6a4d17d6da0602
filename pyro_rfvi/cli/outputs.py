"""--out: checking it before any work is done, and writing it."""

import re
import tempfile
from functools import partial
from pathlib import Path

import typer

from ..saving.container import write_atomically
from .console import note

PREDICTIONS = re.compile(rb"[^\n]*,novelty,is_novel\n")
REPORT = re.compile(rb'<!doctype html>\n<meta name="generator" content="pyro-rfvi">')


def check_out(out: Path, *inputs: Path, force: bool = False, earlier: re.Pattern[bytes] | None = None) -> None:
    """Refuse a path that cannot be written, or that holds something which would be lost.

    :param earlier: how this command's own output begins, which it may replace unasked.
    """
    refusal = partial(typer.BadParameter, param_hint="--out")
    if not out.parent.is_dir():
        raise refusal(f"The folder {out.parent} does not exist.")
    if out.exists():
        if not out.is_file():
            raise refusal(f"{out} is not a regular file: pass the name of one.")
        if any(out.samefile(path) for path in inputs):
            raise refusal(f"{out} is also an input: choose another name.")
        with out.open("rb") as file:
            start = file.read(2**16)
        if start and not force and not (earlier and earlier.match(start)):
            raise refusal(f"{out} exists: choose another name, or pass --force to replace it.")
    try:
        tempfile.TemporaryFile(dir=out.resolve().parent).close()
    except OSError as error:
        raise refusal(f"Cannot write in the folder {out.parent}: {error.strerror}.") from error


def write_out(out: Path, text: str) -> None:
    write_atomically(out, text.encode("utf-8", "backslashreplace"))  # a file's name need not be valid text
    note(f"Saved {out}")
