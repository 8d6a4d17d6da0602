"""Faster parts for Pyro's `SVI`."""

from .fused_optim import FusedOptim
from .recorded_elbo import RecordedELBO
