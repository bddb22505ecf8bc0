"""All transforms, in the order in which they go around a module's forward."""

from collections.abc import Callable

import torch
from torch import nn

from fsdpkit.plan.decisions import Plan, SplitPlan
from fsdpkit.runtime.common.entry_points import Wrapper
from fsdpkit.runtime.transforms.activation_checkpointing import checkpoint_activations
from fsdpkit.runtime.transforms.fp32 import keep_in_fp32
from fsdpkit.runtime.transforms.loaded_dtype import keep_loaded_dtypes
from fsdpkit.runtime.transforms.max_norm import renorm_together
from fsdpkit.runtime.transforms.sync_batchnorm import sync_on_cpus

# A transform picks modules, and gives each a wrapper that can be copied and pickled, such as a partial.
Transform = Callable[[nn.Module, Plan | SplitPlan, torch.device], dict[nn.Module, Wrapper]]

TRANSFORMS: tuple[Transform, ...] = (
    sync_on_cpus,  # innermost, since it takes the place of the forward
    renorm_together,
    keep_loaded_dtypes,
    keep_in_fp32,
    checkpoint_activations,  # outermost, so that the second run goes through all the others again
)


def choose_wrappers(model: nn.Module, plan: Plan | SplitPlan, device: torch.device) -> dict[nn.Module, list[Wrapper]]:
    """Call before the weights are changed, while they still have the dtypes that they were loaded in."""
    wrappers: dict[nn.Module, list[Wrapper]] = {}
    for transform in TRANSFORMS:
        for module, wrapper in transform(model, plan, device).items():
            wrappers.setdefault(module, []).append(wrapper)
    return wrappers
