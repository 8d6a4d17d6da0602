"""What method="auto" does for a regression."""

from dataclasses import replace

from .papers import RECIPES

AUTO = replace(RECIPES["rfvi"], switch=0.5)
