"""Convert between a whole tensor and one rank's share of it."""

import torch
from torch.distributed.tensor import DTensor

from fsdpkit.errors import FsdpkitError


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's share of a DTensor, outside autograd. Writing to it changes the DTensor."""
    assert isinstance(tensor, DTensor)
    with torch.no_grad():
        return tensor.to_local()


def my_rows(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The part of `whole` that this rank holds of the DTensor `like`."""
    assert isinstance(like, DTensor)
    if like.placements[-1].is_replicate():
        return whole
    mesh = like.device_mesh
    rows = -(-len(whole) // mesh.size(-1))
    start = rows * mesh.get_local_rank(mesh.ndim - 1)
    return whole[start : start + rows]


@torch.no_grad()
def shard_like(whole: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`whole`, which every rank has, laid out as `like`. No collective."""
    sharded = torch.empty_like(like, dtype=whole.dtype)
    local(sharded).copy_(my_rows(whole, like))
    return sharded


def assign(weight: DTensor, values: torch.Tensor) -> None:
    """Overwrite a sharded weight with values that are whole, or sharded as it is. No collective, as a rule."""
    if (values.shape, values.dtype) != (weight.shape, weight.dtype):
        raise FsdpkitError(
            f"A sharded weight of {tuple(weight.shape)}, {weight.dtype} cannot take .data of {tuple(values.shape)}, "
            f"{values.dtype}. Change shapes and dtypes before the recipe is applied."
        )
    if isinstance(values, DTensor):
        share = local(values.redistribute(placements=weight.placements)).detach()
    else:
        share = my_rows(values.detach(), weight)
    local(weight).data.copy_(share)


@torch.no_grad()
def gather_whole(tensor: DTensor) -> torch.Tensor:
    """A collective. An offloaded shard visits the GPU first, since NCCL takes no CPU tensor."""
    on_device = tensor.to(tensor.device_mesh.device_type)
    assert isinstance(on_device, DTensor)
    return on_device.full_tensor()
