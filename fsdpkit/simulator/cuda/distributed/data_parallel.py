"""The C++ copies that nn.DataParallel is built on, after torch/csrc/cuda/comm.cpp, and a guard for DDP."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fsdpkit.simulator.cuda.memory import storages
from fsdpkit.simulator.cuda.ops.calls import clue_about
from fsdpkit.simulator.outcome import Cause
from fsdpkit.simulator.process.failures import refusal
from fsdpkit.simulator.process.patching import around

_homes: WeakKeyDictionary[Any, list[tuple[str, Tensor, torch.device]]] = WeakKeyDictionary()


def _scatter(tensor: Tensor, gpus: Sequence[int], sizes: Any, dim: int, streams: Any) -> list[Tensor]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(gpus), dim)
    return [
        chunk if chunk.get_device() == gpu else chunk.to(gpu, memory_format=torch.preserve_format)
        for chunk, gpu in zip(chunks, gpus, strict=False)
    ]


def _gather(tensors: Sequence[Tensor], dim: int, gpu: int | None) -> Tensor:
    first = tensors[0]
    if any(t.shape[:dim] != first.shape[:dim] or t.shape[dim:][1:] != first.shape[dim:][1:] for t in tensors):
        raise RuntimeError(f"Input tensors have invalid shapes to gather: {[list(t.shape) for t in tensors]}")
    shape, sizes = list(first.shape), [tensor.shape[dim] for tensor in tensors]
    shape[dim] = sum(sizes)
    whole = first.new_empty(shape, device="cpu" if gpu == -1 else "cuda" if gpu is None else gpu)
    for part, tensor in zip(whole.split(sizes, dim), tensors, strict=True):
        part.copy_(tensor)
    return whole


def _broadcast_coalesced(tensors: Sequence[Tensor], gpus: Sequence[int], buffer_size: int) -> list[list[Tensor]]:
    if any(tensor.get_device() != gpus[0] for tensor in tensors):
        raise RuntimeError("All tensors must be on devices[0]")
    return [list(tensors), *([tensor.detach().to(gpu) for tensor in tensors] for gpu in gpus[1:])]


def _start_ddp(original: Any, ddp: Any, *args: Any, **kwargs: Any) -> None:
    original(ddp, *args, **kwargs)
    managed = {id(parameter) for parameter in ddp._module_parameters if parameter.requires_grad}
    _homes[ddp] = [(name, p, p.device) for name, p in ddp.module.named_parameters() if id(p) in managed]


def _run_ddp(original: Any, ddp: Any, *args: Any, **kwargs: Any) -> Any:
    """Stricter than a GPU, where the same fault shows only if a gradient is already there when DDP looks."""
    output = original(ddp, *args, **kwargs)
    for name, parameter, home in _homes.get(ddp, ()) if torch.is_grad_enabled() else ():
        if parameter.device != home:
            message = (
                f"`{name}` is on {parameter.device}, but was on {home} when DDP laid out its buckets. Backward then "
                "fails with `grad.device() == bucket_view.device() INTERNAL ASSERT FAILED`, or leaves this rank's "
                "gradient out without a word. Place every layer before DDP wraps the model."
            )
            with storages.unobserved():
                raise refusal(RuntimeError(message), Cause.DEVICE, [clue_about(name, parameter, Cause.DEVICE)])
    return output


def install() -> None:
    around(DistributedDataParallel, "__init__")(_start_ddp)
    around(DistributedDataParallel, "forward")(_run_ddp)
    vars(torch._C).update(
        _scatter=_scatter,
        _gather=_gather,
        _broadcast=lambda tensor, gpus: [tensor.to(gpu) for gpu in gpus],
        _broadcast_coalesced=_broadcast_coalesced,
    )
