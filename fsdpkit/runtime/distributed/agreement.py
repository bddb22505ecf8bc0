"""Make a tensor that each rank has made by itself the same on all of them. Both functions are collectives."""

import torch
import torch.distributed as dist
from torch import Tensor


@torch.no_grad()
def from_first_rank(tensor: Tensor, device: torch.device | str, copy: bool = True) -> Tensor:
    """Rank 0's values, on the device of the process group."""
    ours = tensor.detach().to(device, memory_format=torch.contiguous_format, copy=copy)
    if ours.layout is torch.strided:
        ours = ours.contiguous()
        dist.broadcast(as_bytes(ours), src=0)
    return ours


@torch.no_grad()
def mean_over_ranks(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Summed in fp64, so that values on which the ranks agree already come back exactly."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    total = tensor.detach().to(device, wide, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total)
    return total.div_(dist.get_world_size()).to(tensor.dtype)


def as_bytes(contiguous: Tensor) -> Tensor:
    """No backend takes every dtype."""
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
