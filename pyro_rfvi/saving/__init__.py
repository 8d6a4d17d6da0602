"""Models as single files that hold no code."""

from .atomic import PathLike
