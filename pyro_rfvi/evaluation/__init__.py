"""Scoring a model, and looking at it."""

from .evaluate import evaluate

__all__ = ["evaluate"]
