"""What a command says on stderr. Each message is one line."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
import typer
from typer.core import TyperGroup

from ..training.hardware import choose_device

_UsageError: Any = typer.BadParameter.__base__  # click's UsageError, which older typers give no public name


def note(text: object) -> None:
    typer.echo(" ".join(str(text).splitlines()), err=True)


def listed(names: Iterable[object], most: int = 8) -> str:
    """Such as "'a', 'b' and 3 more"."""
    quoted = [repr(str(name)) for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if len(quoted) > most else "")


def announce_device(name: str | None, for_images: bool, weight: torch.Tensor | None = None) -> torch.device:
    """For images the named device or the best one, and for tables the CPU. `weight` is one of a built network's."""
    device = choose_device(name if for_images else name or "cpu", torch.empty(0) if weight is None else weight)
    if not for_images and device.type != "cpu":
        note(f"Warning: --device {name} is for images. Tables run on the CPU.")
        device = torch.device("cpu")
    note(f"Device: {device}")
    return device


class WithoutTracebacks(TyperGroup):
    """Shows a warning or a user's mistake as one line. A mistake ends the command: with 2 if it is in the arguments."""

    def invoke(self, ctx: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(f"Warning: {message}")
            try:
                super().invoke(ctx)
            except _UsageError as error:
                note(f"Error: {error.format_message()}")
                raise typer.Exit(2) from error
            except (ValueError, OSError, FloatingPointError) as error:
                note(f"Error: {error}")
                raise typer.Exit(1) from error
