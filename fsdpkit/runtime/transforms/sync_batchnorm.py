"""SyncBatchNorm for CPU ranks, which torch refuses, so that a GPU script also runs on a laptop."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fsdpkit.plan.decisions import Plan, SplitPlan
from fsdpkit.runtime.common.entry_points import Method, Wrapper


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return _SumOverRanks.apply(gradient)


def sync_on_cpus(model: nn.Module, _plan: Plan | SplitPlan, device: torch.device) -> dict[nn.Module, Wrapper]:
    norms = [module for module in model.modules() if isinstance(module, nn.SyncBatchNorm)]
    return {norm: partial(_forward, norm) for norm in norms if device.type == "cpu"}


def _forward(norm: nn.SyncBatchNorm, forward: Method, /, input: torch.Tensor) -> torch.Tensor:
    if not norm.training:
        return forward(input)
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
