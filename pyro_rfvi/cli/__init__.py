"""The `pyro-rfvi` command."""

from .commands import app
