"""Models as single files that hold no code."""

from .model_file import load, save

__all__ = ["load", "save"]
