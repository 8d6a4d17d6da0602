"""What method="auto" does for classes and labels."""

from .papers import RECIPES

AUTO = RECIPES["rfvi"]
