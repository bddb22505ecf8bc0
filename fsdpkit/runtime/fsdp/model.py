"""A sharded model, and the door through which its computation passes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fsdpkit.plan.decisions import Plan
from fsdpkit.runtime.common.autocast import autocast_if, needs_autocast
from fsdpkit.runtime.common.entry_points import look_for_new_weights, refuse_torchscript
from fsdpkit.runtime.common.inventory import Inventory
from fsdpkit.runtime.common.nested import inputs_on, map_tensors, widen
from fsdpkit.runtime.common.statistics import RunningStatistics
from fsdpkit.runtime.common.stepping import STEP
from fsdpkit.runtime.distributed.barrier import wait_for_all_ranks
from fsdpkit.runtime.fsdp.optimizer_state import shard_state_of
from fsdpkit.runtime.fsdp.reduction import Reduction
from fsdpkit.runtime.fsdp.schedule import Schedule
from fsdpkit.runtime.fsdp.tensors.shard import Ranks
from fsdpkit.runtime.fsdp.tensors.tensor import ShardedTensor
from fsdpkit.runtime.fsdp.units import Replicas, ShardedUnit
from fsdpkit.runtime.parallel_model import ParallelModel, find_parallel


class ShardedModel(ParallelModel):
    plan: Plan
    reduction: Reduction

    def __init__(
        self, plan: Plan, ranks: Ranks, device: torch.device, take_in_new_weights: Callable[["ShardedModel"], None]
    ) -> None:
        super().__init__()
        self.plan, self.ranks, self.device = plan, ranks, device
        self.reduction = Reduction(RunningStatistics([]), device, plan.defer_reduction)
        self.schedule = Schedule(self.reduction, plan.idle_bytes, device)
        self._take_in_new_weights, self._inventory = take_in_new_weights, Inventory()
        self._evaluated: set[Hashable] = set()

    @property
    def units(self) -> list[ShardedUnit]:
        return list(self.reduction.order.units)

    @property
    def replicas(self) -> Replicas:
        return self.reduction.replicas

    @property
    def in_pass(self) -> bool:
        return self.schedule.computing

    def run(self, entry: Hashable, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function` as a pass."""
        args, kwargs = inputs_on(self.device, (args, kwargs))
        with self.new_pass(entry) as our_autocast:
            output = function(*args, **kwargs)
        # A caller outside autocast expects fp32, to compute a loss for one.
        return map_tensors(widen, output) if our_autocast else output

    def repeat(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The same in backward, for a script that has checkpointed the whole call."""
        args, kwargs = inputs_on(self.device, (args, kwargs))
        with autocast_if(needed := needs_autocast(self.plan.precision, self.device), self.plan.precision, self.device):
            output = function(*args, **kwargs)
        return map_tensors(widen, output) if needed else output

    def step(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self.new_pass(name):
            return self.schedule.call(function, args, kwargs)

    def meet_before_evaluating(self, entry: Hashable) -> None:
        """Once for each way in, since a script that samples on rank 0 alone does so from the first time on."""
        if self.reduction.order.units and not torch.is_grad_enabled() and entry not in self._evaluated:
            self._evaluated.add(entry)
            wait_for_all_ranks("evaluate")

    @contextmanager
    def new_pass(self, entry: Hashable) -> Iterator[bool]:
        """Yields whether it turned autocast on."""
        STEP.forget()
        if torch.jit.is_tracing():
            refuse_torchscript()
        needed = needs_autocast(self.plan.precision, self.device)
        self._catch_up()
        with self.schedule.new_pass(entry), autocast_if(needed, self.plan.precision, self.device):
            yield needed

    @torch.compiler.disable
    def _catch_up(self) -> None:
        """With what the script has added. A buffer made like an offloaded weight, such as a pruning mask, is in RAM."""
        look_for_new_weights(self, self._inventory, self._take_in_new_weights)
        for module in self.modules if self.plan.cpu_offload else ():
            for buffer in module.buffers(recurse=False):
                if type(buffer) is torch.Tensor and buffer.device != self.device:
                    buffer.data = buffer.to(self.device)

    def manages(self, weight: torch.Tensor) -> bool:
        owner = weight._weight if isinstance(weight, ShardedTensor) else None
        return owner is not None and owner.schedule is self.schedule

    def adopt(self, optimizer: Optimizer) -> None:
        shard_state_of(optimizer)

    def before_update(self, optimizer: Optimizer, weights: Sequence[torch.Tensor]) -> None:
        self.schedule.expire()

    def after_update(self, weights: Sequence[Any]) -> None:
        self.schedule.expire()
        for weight in weights:
            if (pass_on := weight._shard.after_change) is not None:
                pass_on()


def find_sharded(module: nn.Module) -> list[ShardedModel]:
    return [parallel for parallel in find_parallel(module) if isinstance(parallel, ShardedModel)]
