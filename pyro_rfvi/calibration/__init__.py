"""What a model learns from held-out data."""

from .base import Calibration
