"""Keep the dtypes of the plain model's activations, whatever its weights are stored and gathered in.

Autocast does not touch a lookup, which has its table's dtype, and the residual stream of a language model takes that
dtype on. A table may be gathered in 16 bits though the model is fp32, or have an fp32 master though it was loaded in
bf16. In the second case an fp32 stream would double the activations that are kept for backward.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from fsdpkit.plan.decisions import Plan, SplitPlan
from fsdpkit.runtime.common.entry_points import Method, Wrapper
from fsdpkit.runtime.common.nested import map_tensors, wide
from fsdpkit.runtime.transforms.fp32 import modules_in_fp32
from fsdpkit.structure.weights import is_matmul_layer

# On the module, so that a copy of the model, whose weights are fp32 by then, has it too.
_ATTRIBUTE = "_fsdpkit_loaded_dtype"


def keep_loaded_dtypes(model: nn.Module, plan: Plan | SplitPlan, device: torch.device) -> dict[nn.Module, Wrapper]:
    wrappers: dict[nn.Module, Wrapper] = {}
    in_fp32 = modules_in_fp32(model, plan)
    for module in model.modules() if plan.precision != "fp32" else ():
        weight = next(module.parameters(recurse=False), None)
        if weight is None or module in in_fp32 or wide(weight.dtype) != torch.float32:
            continue
        loaded = vars(module).setdefault(_ATTRIBUTE, weight.dtype)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            wrappers[module] = partial(_look_up_in, loaded)
        elif is_matmul_layer(module) and loaded != torch.float32:
            wrappers[module] = partial(_multiply_in, loaded, device)
    return wrappers


def lookup_dtype(module: nn.Module, weight: torch.Tensor) -> torch.dtype:
    """For rows that a model picks from one of its weights by itself."""
    return vars(module).get(_ATTRIBUTE, wide(weight.dtype)) if weight.is_floating_point() else weight.dtype


def _look_up_in(dtype: torch.dtype, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    return map_tensors(lambda rows: rows.to(dtype) if rows.is_floating_point() else rows, forward(*args, **kwargs))


def _multiply_in(dtype: torch.dtype, device: torch.device, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
    """Where a 16-bit model turns autocast off, its layers are still given 16-bit input."""
    if torch.is_autocast_enabled(device.type) or not args or getattr(args[0], "dtype", None) != dtype:
        return forward(*args, **kwargs)
    with torch.autocast(device.type, dtype):
        return forward(*args, **kwargs)
