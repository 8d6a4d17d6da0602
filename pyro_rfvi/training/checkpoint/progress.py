"""How far a run has come, as nested dicts and lists of tensors and plain values, and back."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...likelihoods.grouping import Grouping
from ...saving import state
from ..divergence import LossWatch

if TYPE_CHECKING:
    from ..trainer import Trainer


@dataclass
class PartOfEpoch:
    """The steps that an epoch has had so far, their summed loss, and the generators' states after them, by device."""

    lr: float
    steps: int = 0
    loss: float = 0.0
    random: dict[str, Tensor] = field(default_factory=dict)

    def note_random(self, device: torch.device) -> None:
        self.random["cpu"] = torch.get_rng_state()
        if device.type != "cpu":
            self.random[device.type] = torch.get_device_module(device).get_rng_state(device)

    def restore_random(self, device: torch.device) -> None:
        if "cpu" in self.random:
            torch.set_rng_state(self.random["cpu"])
        if device.type != "cpu" and device.type in self.random:
            torch.get_device_module(device).set_rng_state(self.random[device.type], device)


def of_model(run: "Trainer") -> dict[str, Any]:
    """A copy of what a recipe's priors may be built from, but for the trajectory, which stops at the switch."""
    tensors, kinds = state.collect(run.bnn)
    copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    return {"epoch": run.epoch, "step": run.step, "tensors": copies, "kinds": kinds}


def restore_model(run: "Trainer", saved: dict[str, Any]) -> None:
    run.epoch, run.step = saved["epoch"], saved["step"]
    state.restore(run.bnn, saved["tensors"], **saved["kinds"], assign=False)


def of_loop(run: "Trainer") -> dict[str, Any]:
    return {
        "optimizer": run.optim.get_state(),
        "part": run.part and vars(run.part),
        "watch": asdict(run.watch),
        "stopping": {field.name: getattr(run.stopping, field.name) for field in fields(run.stopping)},
        "records": [_records_of(each) for each in (run, *run.runs)],
    }


def restore_loop(run: "Trainer", saved: dict[str, Any]) -> None:
    optimizer = saved["optimizer"]["optimizer"]
    optimizer["state"] = {int(index): moments for index, moments in optimizer["state"].items()}  # JSON's keys are text
    run.optim.set_state(saved["optimizer"])
    run.part, run.watch = saved["part"] and PartOfEpoch(**saved["part"]), LossWatch(**saved["watch"])
    run.stopping = replace(run.stopping, **saved.get("stopping", {}))  # version 1 has none
    for each, records in zip((run, *run.runs), saved["records"], strict=True):
        each.whole.history[:] = records["history"]
        grouping = records["grouping"] and Grouping(**records["grouping"])
        vars(each.trajectory).update(records["trajectory"], grouping=grouping)


def _records_of(run: "Trainer") -> dict[str, Any]:
    trajectory = run.trajectory
    return {
        "history": run.whole.history,
        "trajectory": {name: value for name, value in vars(trajectory).items() if name not in ("bnn", "grouping")},
        "grouping": trajectory.grouping and asdict(trajectory.grouping),
    }
