"""Working as one of several processes, as under `torchrun`. In a single process, nothing here does anything."""

import os
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

Item = TypeVar("Item")


def join() -> None:
    """Join the group that `torchrun` describes, and take this rank's GPU, unless the script has done so already."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    if world_size() > 1 and torch.cuda.is_available() and torch.cuda.current_device() == 0:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", rank())) % torch.cuda.device_count())


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def gather(item: Item) -> list[Item]:
    """Every rank's `item`, in order. Its tensors should be on the CPU."""
    items: list[Any] = [item] * world_size()
    if len(items) > 1:
        dist.all_gather_object(items, item)
    return items


@torch.no_grad()
def copy_from_first(tensors: Iterable[Tensor]) -> None:
    """Give the tensors rank 0's values."""
    for tensor in tensors if world_size() > 1 else ():
        dense = tensor.contiguous()
        dist.broadcast(dense, src=0)
        tensor.copy_(dense)


def in_step(values: Tensor, op: Literal["sum", "min", "max"]) -> Tensor:
    """Reduce over the ranks that share this step.

    Only inside `DistributedDataParallel`'s forward pass are all ranks sure to come here together, so anywhere
    else the values stay as they are.
    """
    ddp = DistributedDataParallel._get_active_ddp_module()
    if ddp is not None:
        values = values.detach().clone()
        dist.all_reduce(values, getattr(dist.ReduceOp, op.upper()), ddp.process_group)
    return values
