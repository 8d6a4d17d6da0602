"""Keeping a run on disk, so that it can resume."""
