"""Running a network without disturbing it."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_lock = threading.Lock()
_users: Counter[nn.Module] = Counter()
_flags: dict[nn.Module, list[tuple[nn.Module, bool]]] = {}


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Hold `network` in eval mode, then give each layer back the mode that it had.

    Threads may overlap: the first one in switches the modes, and the last one out restores them.
    """
    with _lock:
        if not _users[network]:
            _flags[network] = [(layer, layer.training) for layer in network.modules()]
            if any(training for _, training in _flags[network]):
                network.eval()
        _users[network] += 1
    try:
        yield
    finally:
        with _lock:
            _users[network] -= 1
            if not _users[network]:
                del _users[network]
                for layer, training in _flags.pop(network):
                    if layer.training != training:
                        layer.train(training)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's and the device's random numbers, then put the caller's streams back."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield
