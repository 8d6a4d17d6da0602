"""Limits of size, above real use. Beyond them a run would exhaust the memory or overflow, so it is refused at once."""

import math

MAX_OUTPUTS = 100_000
"""Classes, labels or target columns."""
MAX_FEATURES = 16_384
"""Inputs of the last layer. Novelty keeps their covariance, which grows as the square."""
MAX_DRAWN = 2**31
"""Numbers in the draws of one call: 8 GB in float32."""
MAX_INPUT = 1e15
"""The size of an input's value. The squares of much larger ones overflow float32."""
MAX_COUNT = 2**24
"""A Poisson target in `fit`. float32 holds every whole number up to it."""
MAX_SPREAD = 1e100
"""The range of a target in `fit`, and the inverse of the least. Their squares must fit float64."""


def check_limit(size: int, limit: int, what: str, remedy: str) -> None:
    if size > limit:
        raise ValueError(f"Got {size:,} {what}, and the limit is {limit:,}: {remedy}.")


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive number, got {value}.")
