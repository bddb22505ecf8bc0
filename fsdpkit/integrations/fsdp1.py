"""Policies for stock FSDP1, which wraps whole modules and so needs a unit for each norm."""

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.fsdp.wrap import CustomPolicy

from fsdpkit.errors import FsdpkitError
from fsdpkit.planner.preferences import Preferences
from fsdpkit.planner.sharding import choose_blocks
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.autocast import DTYPES
from fsdpkit.runtime.refusals import refuse_wrapped
from fsdpkit.structure.blocks import called_members
from fsdpkit.structure.norms import is_norm
from fsdpkit.structure.paths import lineage, select
from fsdpkit.structure.weights import find_ties


class _NormCheck(type):
    def __instancecheck__(cls, module: object) -> bool:
        if not isinstance(module, nn.Module) or not is_norm(module):
            return False
        return next(module.parameters(), None) is not None or next(module.buffers(), None) is not None


class AnyNorm(metaclass=_NormCheck):
    """FSDP1 is told by class what to keep in fp32, before any model is known. This matches every norm."""


def mixed_precision(preferences: Preferences) -> MixedPrecision:
    lacks_bf16 = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = DTYPES[preferences.precision or ("fp16" if lacks_bf16 else "bf16")]
    return torch_private.fsdp1_mixed_precision(
        keep_in_fp32=() if dtype == torch.float32 else (AnyNorm,),
        param_dtype=dtype,
        reduce_dtype=torch.float32,
        buffer_dtype=torch.float32,
    )


def auto_wrap_policy(model: nn.Module, preferences: Preferences) -> CustomPolicy:
    refuse_wrapped(model)
    for option in ("activation_checkpointing", "cpu_offload"):
        if getattr(preferences, option):
            raise FsdpkitError(f"{option}=True is not part of an FSDP1 policy. Set it on FSDP or its strategy.")
    kept = select(model, preferences.keep_fp32, "keep_fp32")
    # FSDP1 gathers a unit when its module is called, so wrap the members of a container that never is.
    units = {
        path: module
        for outer, block in (choose_blocks(model, preferences) | kept).items()
        for path, module in called_members(outer, block)
        if next(module.parameters(), None) is not None
    }
    # A tied weight must lie in one unit: the nearest that holds all its users.
    for names in find_ties(model):
        lineages = [set(lineage(name)) for name in names]
        for path in set.union(*lineages) - set.intersection(*lineages):
            if path in kept:
                raise FsdpkitError(
                    f"keep_fp32 names `{path}`, but FSDP1 cannot part the tied weights {' and '.join(names)}. "
                    "Use recipe.apply(), strategy() or accelerator(), which can."
                )
            units.pop(path, None)
    in_fp32 = MixedPrecision(torch.float32, torch.float32, torch.float32, cast_forward_inputs=True)
    settings: dict[nn.Module, bool | dict[str, MixedPrecision]] = {
        module: {"mixed_precision": in_fp32} if any(p in kept for p in lineage(path)) else True
        for path, module in units.items()
    }
    return CustomPolicy(lambda module: settings.get(module, False))
