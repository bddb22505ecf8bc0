"""SyncBatchNorm for CPU ranks, which torch refuses, so that a GPU script also runs on a laptop."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _SumOverRanks.apply(gradient)


def run_on_cpu(norm: nn.SyncBatchNorm) -> None:
    norm.forward = partial(_forward, norm)  # type: ignore[method-assign]


def _forward(norm: nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
    if not norm.training:
        return nn.SyncBatchNorm.forward(norm, input)
    # Channels last; in fp64, because a variance from raw sums loses digits.
    values = input.movedim(1, -1).double()
    rows = values.reshape(-1, norm.num_features)
    count, total, squares = _SumOverRanks.apply(
        torch.stack([rows.new_full((norm.num_features,), len(rows)), rows.sum(0), rows.square().sum(0)])
    )
    mean = total / count
    variance = squares / count - mean.square()
    if norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            momentum = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.float(), momentum)
            norm.running_var.lerp_((variance * count / (count - 1)).float(), momentum)
    output = (values - mean) * torch.rsqrt(variance + norm.eps)
    if norm.affine:
        output = output * norm.weight + norm.bias
    return output.movedim(-1, 1).to(input.dtype).contiguous()
