"""What a recipe has done to one model, and the door through which its computation passes."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fsdpkit.plan.decisions import Plan
from fsdpkit.runtime.common.autocast import autocast_if, needs_autocast
from fsdpkit.runtime.common.nested import inputs_on, map_tensors, widen
from fsdpkit.runtime.distributed.barrier import wait_for_all_ranks
from fsdpkit.runtime.fsdp.reduction import Reduction
from fsdpkit.runtime.fsdp.schedule import Schedule
from fsdpkit.runtime.fsdp.units import Replicas, ShardedUnit
from fsdpkit.runtime.placement.model import find_split

_ATTRIBUTE = "_fsdpkit"


@dataclass(frozen=True, eq=False)
class ShardedModel:
    plan: Plan
    device: torch.device
    units: tuple[ShardedUnit, ...]
    replicas: Replicas
    schedule: Schedule
    reduction: Reduction
    _evaluated: set[Hashable] = field(default_factory=set)

    def run(self, entry: Hashable, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function` as a pass. `entry` tells passes of one kind from others, for prefetching."""
        args, kwargs = inputs_on(self.device, (args, kwargs))
        with self.new_pass(entry) as our_autocast:
            output = function(*args, **kwargs)
        # A caller outside autocast expects fp32, to compute a loss for one.
        return map_tensors(widen, output) if our_autocast else output

    def step(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a framework's step as a pass. The framework has moved the batch."""
        with self.new_pass(name):
            return self.schedule.call(function, args, kwargs)

    def meet_before_evaluating(self, entry: Hashable) -> None:
        """Once for each way in, since a script that samples on rank 0 alone does so from the first time on."""
        if self.units and not torch.is_grad_enabled() and entry not in self._evaluated:
            self._evaluated.add(entry)
            wait_for_all_ranks("evaluate")

    @contextmanager
    def new_pass(self, entry: Hashable) -> Iterator[bool]:
        needed = needs_autocast(self.plan.precision, self.device)
        with self.schedule.new_pass(entry), autocast_if(needed, self.plan.precision, self.device):
            yield needed

    def attach(self, module: nn.Module) -> None:
        vars(module)[_ATTRIBUTE] = self


def find_sharded(module: nn.Module) -> list[ShardedModel]:
    """For a sharded model, a part of one, or a module around some, such as torch.compile's."""
    return list(dict.fromkeys(vars(part)[_ATTRIBUTE] for part in module.modules() if _ATTRIBUTE in vars(part)))


@contextmanager
def computing(model: nn.Module) -> Iterator[None]:
    """Treat a block of a script as the inside of the model: its weights are at hand, and autocast is on.

    Needed only where a script computes with a weight itself, as in `hidden @ model.embed.weight.T`.
    """
    with ExitStack() as passes:
        for sharded in find_sharded(model):
            if not sharded.schedule.computing:
                passes.enter_context(sharded.new_pass("script"))
        for split in find_split(model):
            if split.open_pass() is None:
                passes.enter_context(split.new_pass())
        yield
