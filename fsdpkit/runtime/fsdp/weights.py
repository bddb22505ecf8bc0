"""What a sharded model knows of each of its weights: its unit, its hooks, and the ways that its gradient may come.

Note [Gradients of a weight]

Autograd never accumulates a weight's gradient itself, for that would be one rank's. A gradient comes

- through the node that lent the unsharded parameters to a pass (`unsharded.py`), which is the usual way;
- through such a node for one weight, if the script computed with it outside a pass, or needed its fp32 digits;
- or straight to the weight's accumulator, from a custom autograd.Function. A hook there takes it away.

Each way ends in `Schedule.on_gradients`, and so in the reduction.

The parameter refers to this record only weakly, and the record holds the accumulator, which holds the parameter in
C++. The other way round would be a cycle that Python cannot collect.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.fsdp import unsharded
from fsdpkit.runtime.fsdp.tensors.assignment import shard_of
from fsdpkit.runtime.fsdp.tensors.shard import Shard, Sharded, Whole
from fsdpkit.runtime.fsdp.tensors.tensor import ShardedTensor, turn_into_weight
from fsdpkit.runtime.fsdp.units import ShardedUnit, Unit

if TYPE_CHECKING:
    from fsdpkit.runtime.fsdp.reduction import Reduction
    from fsdpkit.runtime.fsdp.schedule import Schedule

Hooks = OrderedDict[int, Callable[..., Any]]


class ShardedWeight:
    def __init__(
        self, name: str, parameter: nn.Parameter, shard: Shard, unit: Unit, schedule: "Schedule", lookup_dtype: Any
    ) -> None:
        """Turns `parameter` into a ShardedTensor, and joins `unit`."""
        self.name, self.unit, self.schedule, self.lookup_dtype = name, unit, schedule, lookup_dtype
        self.reduction: Reduction = schedule.reduction
        self.index = len(unit.weights)
        self.dtype = shard.local.dtype
        self.gathered_dtype = unit.dtype if isinstance(unit, ShardedUnit) else self.dtype
        self.is_rounded = self.gathered_dtype != self.dtype
        self.is_offloaded = shard.local.device != schedule.device
        # The same dicts, so that the handles which the script has still remove them.
        self.hooks, self.hooks_after = (hooks or OrderedDict() for hooks in torch_private.gradient_hooks(parameter))
        self.awaiting_hooks: tuple[int, Tensor] | None = None  # in which backward, and the gradient so far
        self.gradient_with_graph: Tensor | None = None  # this rank's, after backward(create_graph=True)

        former = turn_into_weight(parameter, shard)
        self.parameter = cast(ShardedTensor, parameter)
        self.parameter._owner = self._reference = ref(self)
        shard.owners += (self._reference,)
        self._accumulator = _divert_gradients(self.parameter, self)
        _divert_gradients(former, self)  # for a graph that was built before the recipe, if there is one
        unit.weights.append(self)
        self.reduction.add_weight(self)

    @property
    def shard(self) -> Shard:
        return self.parameter._shard

    @property
    def is_trainable(self) -> bool:
        with torch_private.subclasses_off():
            return self.parameter.requires_grad

    @property
    def gradient_shard(self) -> Shard | None:
        """As it is now, finished or not."""
        return None if (gradient := self.parameter._gradient) is None else shard_of(gradient)

    @property
    def in_pass(self) -> bool:
        return self.schedule.in_pass

    @property
    def computing(self) -> bool:
        return self.schedule.computing

    def add_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """As under DDP, it sees this rank's whole gradient, before averaging."""
        return _register(self.hooks, hook)

    def add_hook_after(self, hook: Callable[..., Any]) -> RemovableHandle:
        """It runs when backward has ended, and sees the averaged gradient."""
        self.reduction.note_hooks(self)
        return _register(self.hooks_after, hook)

    def run_hooks(self, gradient: Tensor) -> Tensor:
        gradient = gradient.to(self.dtype)
        for hook in list(self.hooks.values()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient

    def borrow(self, exact: bool, writes: bool, needed_in_backward: bool) -> Whole | None:
        """The pass's own copy, or None if the caller is to gather the fp32 values, as every rank is about to."""
        if exact and self.is_rounded and self.schedule.may_gather_alone(self, writes):
            return None
        whole = self.schedule.read(self, needed_in_backward).whole(self)
        return unsharded.widened(whole, self) if exact and self.is_rounded else whole

    def keep_for_backward(self, result: Any) -> None:
        self.schedule.keep_for_backward(self.unit, result)

    def attach(self, values: Tensor) -> Tensor:
        """`values`, as a tensor whose gradient comes to this weight."""
        return unsharded.lend_one(self, values, self.schedule.on_gradients)

    def before_write(self) -> None:
        self.schedule.before_write(self)

    def after_write(self, whole: Tensor | None) -> None:
        self.schedule.after_write(self, whole)

    def rebind(self, shard: Shard, whole: Tensor | None) -> None:
        """`weight.data = ...`. FSDP2 gathers from memory of its own, which the old shard leaves for the new one."""
        self.before_write()
        old = self.shard
        old.owners = tuple(owner for owner in old.owners if owner is not self._reference)
        if isinstance(self.unit, ShardedUnit):
            buffer = self.unit.buffers[self.index]
            if old.local is buffer:
                old.local = buffer.clone()
            if not shard.live_owners():  # else it stays in the other weight's memory, and is copied for each gather
                buffer.data.copy_(shard.current())
                shard.local = buffer
        elif shard.local.device != old.local.device:
            shard.local = shard.local.to(old.local.device)
        shard.owners += (self._reference,)
        self.parameter._shard = shard
        self.after_write(whole)


def _register(hooks: Hooks, hook: Callable[..., Any]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def _divert_gradients(parameter: Tensor, weight: ShardedWeight) -> Any:
    """See Note [Gradients of a weight]. The accumulator lasts while someone holds it, frozen weight or not."""
    if not (parameter.is_floating_point() or parameter.is_complex()) or parameter.is_inference():
        return None
    was_trainable = parameter.requires_grad
    accumulator = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_(True)).node
    parameter.requires_grad_(was_trainable)
    accumulator.register_prehook(partial(_take_gradient, ref(weight)))
    return accumulator


def _take_gradient(reference: "ref[ShardedWeight]", gradients: tuple[Tensor | None]) -> tuple[None] | None:
    if (gradient := gradients[0]) is None or (weight := reference()) is None:
        return None
    if isinstance(gradient, Sharded):
        gradient = gradient._shard.layout.gather(gradient._shard.current())
    weight.schedule.on_gradients([weight], [weight.run_hooks(gradient.to(weight.schedule.device))])
    return (None,)
