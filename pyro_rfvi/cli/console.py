"""What a command says on stderr. Each message is one line."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

_UsageError: Any = typer.BadParameter.__base__  # which typer does not export


def note(text: object) -> None:
    typer.echo(" ".join(str(text).splitlines()), err=True)


def listed(names: Iterable[object], most: int = 8) -> str:
    """Such as "'a', 'b' and 3 more"."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


@contextmanager
def without_tracebacks() -> Iterator[None]:
    """Show a warning or a user's mistake as one line. A mistake ends the command: with 2 if it is in the arguments."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: note(f"Warning: {message}")
        warnings.filterwarnings("ignore", "(Classes|The labels) .* have one ")  # the commands say so themselves
        try:
            yield
        except _UsageError as error:
            note(f"Error: {error.format_message()}")
            raise typer.Exit(2) from error
        except (ValueError, OSError, FloatingPointError) as error:
            note(f"Error: {error}")
            raise typer.Exit(1) from error
