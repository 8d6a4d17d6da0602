"""Keeping a run in a folder, so that it can go on after a crash as if nothing had happened."""

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from ...models import BNN
from ...priors.frozen_network import Reference
from ...runtime import distributed
from ...saving.container import Format, PathLike
from ..divergence import has_finite_weights
from . import fingerprint, format_1
from .signals import HeldSignals

FORMAT = Format("pyro-rfvi checkpoint", version=2)

WRITING_SHARE, FREE_SECONDS = 0.02, 0.1
"""Writes are skipped while they have taken more than this share of the run's time, and this much besides."""

SECONDS_WITHIN_EPOCH = 60.0
"""How long after the last write a long epoch gets one between two steps."""


class Resumable(Protocol):
    """What a checkpoint needs of a `Trainer`."""

    stepped: BNN  # the model that its steps train
    epoch: int
    step: int
    is_at_rest: bool  # whether no step or validation is under way, so that its state can be written

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Checkpoint:
    """One file, replaced atomically. Making one takes the `run` to where the file is, or writes the first.

    Priors are code, so the file also holds the model as it was at the switch. The recipe builds them again from
    that, and they then take their saved state.
    """

    def __init__(self, run: Resumable, folder: PathLike, fingerprint: dict[str, Any]) -> None:
        self.run, self.path, self.fingerprint = run, _path_in(folder), fingerprint
        self.switch: dict[str, Any] | None = None
        self.priors = run.stepped.priors
        self._signals = HeldSignals()
        saved = _read(self.path)
        self.written = saved and (saved["model"]["epoch"], saved["model"]["step"])
        if len(set(distributed.gather(self.written))) > 1:
            raise ValueError(f"The processes see different checkpoints at {self.path}: use a folder that all share.")
        if saved is None:
            self._write()  # now, since a folder that cannot be written to should not cost an epoch
        else:
            self._restore(saved)
        self._began = self._last = time.monotonic()
        self._spent = 0.0

    @staticmethod
    def seed_in(folder: PathLike) -> int | None:
        """The seed of the run that the folder holds, if any."""
        saved = _read(_path_in(folder))
        return None if saved is None else saved["fingerprint"]["seed"]

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Write when the block ends, or is interrupted between steps."""
        with self._signals if distributed.world_size() == 1 else nullcontext():
            try:
                yield
            except BaseException as error:
                # Ctrl-C also ends a DataLoader's workers, and then it is their death that is raised.
                if self.run.is_at_rest and (self._signals.pending or not isinstance(error, Exception)):
                    self._write()
                if self.written:
                    error.add_note(f"{self.path} holds the run as it was after step {self.written[1]}.")
                raise
            self._write()

    def rest(self, within_epoch: bool, is_sound: bool) -> None:
        """Between two steps or epochs: write if that is due and the loss is sound, and let a held signal act."""
        now = time.monotonic()
        is_due = not within_epoch or now - self._last >= SECONDS_WITHIN_EPOCH
        is_affordable = self._spent <= FREE_SECONDS + WRITING_SHARE * (now - self._began)
        if self._signals.pending or (is_due and is_affordable and is_sound):
            self._write()
            self._last = time.monotonic()
            self._spent += self._last - now
        if self._signals.pending:
            self._signals.deliver()

    @contextmanager
    def switching(self) -> Iterator[None]:
        """Around the recipe's building of its priors."""
        model = self.run.state_dict()["model"]
        model["tensors"] = {name: tensor.detach().to("cpu", copy=True) for name, tensor in model["tensors"].items()}
        yield
        self.priors = self.run.stepped.priors
        self.switch = {"model": model, "priors": fingerprint.of_priors(self.priors)}

    def _write(self) -> None:
        run = self.run
        if distributed.rank() > 0 or self.written == (run.epoch, run.step) or not has_finite_weights(run.stepped):
            return
        if run.stepped.priors != self.priors:
            warnings.warn(
                f"A checkpoint cannot hold priors that a callback set, so {self.path} stays as it was before them: "
                "pass them in a Recipe.",
                stacklevel=2,
            )
            return
        tensors: dict[str, Tensor] = {}
        content: dict[str, Any] = run.state_dict() | {"switch": self.switch, "fingerprint": self.fingerprint}
        for prior, state in zip(self.priors, content["priors"] or (), strict=True):
            references = tuple(f"{name}." for name, part in prior.named_modules() if isinstance(part, Reference))
            for name in [name for name in state if name.startswith(references)]:
                del state[name]  # a frozen network is as the recipe builds it
        FORMAT.write(self.path, _pack(content, tensors), tensors)
        self.written = run.epoch, run.step

    def _restore(self, saved: dict[str, Any]) -> None:
        saved = format_1.upgrade(saved, self.path, stops_early=self.fingerprint["early stopping"] is not None)
        self._refuse(fingerprint.differences(saved["fingerprint"], self.fingerprint))
        optimizer = saved["optimizer"]["optimizer"]
        optimizer["state"] = {int(key): moments for key, moments in optimizer["state"].items()}  # JSON's keys are text
        self.switch = saved["switch"]
        if self.switch is not None:
            self.run.load_state_dict(saved | {"model": self.switch["model"], "priors": []})
            self.priors = self.run.stepped.priors
            self._refuse(["priors"] if fingerprint.of_priors(self.priors) != self.switch["priors"] else [])
        self.run.load_state_dict(saved)

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise ValueError(
                f"{self.path} is from a run that differs in {', '.join(differences)}, and is left as it is: "
                "repeat that run's arguments to resume it, or pass another folder."
            )


def _path_in(folder: PathLike) -> Path:
    folder = Path(folder).expanduser().resolve()
    if folder.is_file():
        raise ValueError(f"checkpoint must be a folder, and {folder} is a file: pass the folder that holds it.")
    return folder / "checkpoint.safetensors"


def _read(path: Path) -> dict[str, Any] | None:
    return _unpack(*FORMAT.read(path)) if path.exists() else None


def _pack(value: Any, tensors: dict[str, Tensor], name: str = "") -> Any:
    """The value with each tensor moved to `tensors`, and its name there left in its place."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"__tensor__": name}
    if isinstance(value, dict):
        return {key: _pack(item, tensors, f"{name}/{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_pack(item, tensors, f"{name}/{index}") for index, item in enumerate(value)]
    return value


def _unpack(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, dict) and "__tensor__" in value:
        return tensors[value["__tensor__"]]
    if isinstance(value, dict):
        return {key: _unpack(item, tensors) for key, item in value.items()}
    return [_unpack(item, tensors) for item in value] if isinstance(value, list) else value
