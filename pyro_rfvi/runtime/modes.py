"""Running a network without disturbing it."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn

_lock, _turn = threading.Lock(), threading.RLock()
_users: Counter[nn.Module] = Counter()
_flags: dict[nn.Module, list[tuple[nn.Module, bool]]] = {}


def briefly_locked() -> AbstractContextManager[bool]:
    """Guard a change to a network that threads share, such as a new hook. Nothing slow may run under it."""
    return _lock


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


def exclusive() -> AbstractContextManager[bool]:
    """Take this thread's turn at what the process shares: torch's generators, Pyro's handlers, the warning filters."""
    return _turn


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's and the device's random numbers, then put the caller's streams back. It is `exclusive`."""
    accelerators = [] if device.type == "cpu" else [device]
    with exclusive(), torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield


def _renew_locks() -> None:
    """A forked process, such as a DataLoader's worker, lacks the threads that would release them."""
    global _lock, _turn
    _lock, _turn = threading.Lock(), threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_renew_locks)
