"""Convert between a whole tensor and one rank's share of it, for saving and loading. Stock DTensors are taken too."""

import torch
from torch.distributed.tensor import DTensor

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.fsdp.tensors.shard import Layout, Ranks, Sharded


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's share, outside autograd. Writing to it changes the tensor."""
    assert isinstance(tensor, DTensor)
    return torch_private.share_of(tensor)


def my_rows(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The part of `whole` that this rank holds of `like`."""
    return _layout(like).my_rows(whole)


@torch.no_grad()
def shard_like(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`whole`, which every rank has, laid out as `like`. No collective."""
    sharded = torch.empty_like(like, dtype=whole.dtype)
    local(sharded).copy_(my_rows(whole, like))
    return sharded


@torch.no_grad()
def gather_whole(tensor: DTensor) -> torch.Tensor:
    """A collective, whose result is on the GPU even for an offloaded shard. State in fewer bits is unpacked."""
    return _layout(tensor).gather(unpacked(local(tensor))).to(tensor.device_mesh.device_type)


def unpacked(tensor: torch.Tensor) -> torch.Tensor:
    """The plain values of quantised optimizer state."""
    return tensor.dequantize(tensor.dtype) if torch_private.inner_tensors(tensor) else tensor  # type: ignore[call-arg]


def as_stock(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor of torch's own over the same memory, for a library that may write to it. Other tensors as they are."""
    if not isinstance(tensor, Sharded):
        return tensor
    tensor._shard.version += 1
    return tensor._shard.as_dtensor()


def _layout(tensor: torch.Tensor) -> Layout:
    if isinstance(tensor, Sharded):
        return tensor._shard.layout
    assert isinstance(tensor, DTensor)
    return Layout(Ranks(tensor.device_mesh), tensor.shape, tensor.placements[-1].is_shard())
