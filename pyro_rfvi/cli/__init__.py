"""The `pyro-rfvi` command."""

from .commands import app

__all__ = ["app"]
