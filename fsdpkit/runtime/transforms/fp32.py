"""Run the modules that `keep_fp32` names outside autocast."""

from functools import partial
from typing import Any

import torch
from torch import nn

from fsdpkit.plan.decisions import Plan, SplitPlan
from fsdpkit.runtime.common.entry_points import Method, Wrapper
from fsdpkit.runtime.common.nested import map_tensors, widen


def keep_in_fp32(model: nn.Module, plan: Plan | SplitPlan, device: torch.device) -> dict[nn.Module, Wrapper]:
    return {model.get_submodule(path): partial(forward_in_fp32, device) for path in plan.fp32_modules}


def forward_in_fp32(device: torch.device, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device.type, enabled=False):
        return forward(*map_tensors(widen, args), **map_tensors(widen, kwargs))


def modules_in_fp32(model: nn.Module, plan: Plan | SplitPlan) -> set[nn.Module]:
    return {part for path in plan.fp32_modules for part in model.get_submodule(path).modules()}
