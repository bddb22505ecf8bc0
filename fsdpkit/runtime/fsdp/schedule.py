"""Gather a unit when the model reads one of its weights, and again when backward comes back to that read.

Note [Gathering on read]

Stock FSDP2 gathers a unit when its module is called, which fails for a model that unpacks a container, uses a weight
outside its module or calls a child directly. Here the read of `module.weight` itself gathers.

    forward    read w ──▶ gather ──▶ ... the reading call returns ──▶ the unit may be released
    backward   that call's output gets a gradient ──▶ gather ──▶ ... all uses done ──▶ reduce, release

Reads and returns are stamped with a tick. Autograd runs nodes in the reverse of their making, so once it reaches a
call's output, all later reads are done with. What is gathered and released, and when, depends only on which units
each call read. So the ranks stay in step while they use different weights of one unit.
"""

import itertools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.nested import find_tensors, map_tensors
from fsdpkit.runtime.distributed.barrier import all_ranks_come, wait_for_all_ranks
from fsdpkit.runtime.fsdp.gather_cache import GatherCache
from fsdpkit.runtime.fsdp.reduction import Reduction
from fsdpkit.runtime.fsdp.tensors.on_wholes import WholeView, copy_as_gathered, exact_view
from fsdpkit.runtime.fsdp.units import Gradients, ShardedUnit, Unit
from fsdpkit.runtime.fsdp.unsharded import StandsForWeight, UnshardedParameters, WatchedParameter
from fsdpkit.runtime.torch_private import backward_id, in_backward

if TYPE_CHECKING:
    from fsdpkit.runtime.fsdp.weights import ShardedWeight

Reads = dict[ShardedUnit, int]  # the tick of the first read of each unit


class Caller(Enum):
    """Whose code a call runs, which says what it may do with a weight."""

    MODEL = "anything"
    LAYER = "a stock layer's matrix product"
    LOOKUP = "a stock embedding's lookup, whose backward needs no table"


class Schedule:
    def __init__(self, reduction: Reduction, idle_bytes: int, device: torch.device) -> None:
        self.reduction, self.device = reduction, device
        self._storages: set[torch.UntypedStorage] = set()
        self._cache = GatherCache(idle_bytes, reduction.order, self._in_use)
        self._clock = itertools.count()
        self._lent: dict[Unit, UnshardedParameters] = {}
        self._calls: list[Reads] = []  # the running calls, outermost first
        self._caller = Caller.MODEL  # of the innermost
        self._backwards: dict[int, Reads] = {}  # what each running backward() still needs
        self._pinned: set[ShardedUnit] = set()  # needed by a graph whose backward we will not see coming
        self._is_ending_backward = False
        self._ranks_part_ways = False

    def add_unit(self, unit: ShardedUnit) -> None:
        self.reduction.order.add(unit)
        self._storages.update(parameter.untyped_storage() for parameter in unit.unsharded)

    @property
    def in_pass(self) -> bool:
        return bool(self._calls)

    @property
    def computing(self) -> bool:
        """In a pass, or in backward, where activation checkpointing runs parts of one again."""
        return bool(self._calls) or (in_backward() and not self._is_ending_backward)

    def attribute(self, weight: "ShardedWeight") -> Tensor:
        """What `module.weight` is while the model computes."""
        caller = self._caller
        if weight.is_rounded and caller is not Caller.LOOKUP and not torch.is_autocast_enabled(self.device.type):
            view = exact_view(weight.parameter, WatchedParameter)
            vars(view)["parameter"] = weight.parameter
            return view
        lent = self.read(weight, needed_in_backward=caller is Caller.LAYER)
        if caller is not Caller.MODEL or not (weight.is_offloaded or isinstance(weight.unit, ShardedUnit)):
            return lent.parameters[weight.index]
        return lent.watched(weight)

    def read(self, weight: "ShardedWeight", needed_in_backward: bool) -> UnshardedParameters:
        if torch_private.in_functorch():  # which must not take FSDP2's work, or our node, for its own
            with torch_private.outside_functorch():
                return self.read(weight, needed_in_backward)
        unit, tick, track = weight.unit, next(self._clock), torch.is_grad_enabled()
        if isinstance(unit, ShardedUnit):
            (self._calls[-1] if self._calls else self._backward_reads()).setdefault(unit, tick)
            self._cache.gather(unit)
        lent = self._lent.get(unit)
        if lent is None or (track and lent.parameters[weight.index].requires_grad != weight.is_trainable):
            with torch.inference_mode(False), torch.set_grad_enabled(track):
                lent = self._lent[unit] = UnshardedParameters(unit, partial(self._on_unit_gradients, unit, tick))
        if track and needed_in_backward:
            lent.note_use(weight)
        return lent

    def may_gather_alone(self, weight: "ShardedWeight", writes: bool) -> bool:
        """Whether all ranks are here to gather one weight in fp32. Within a unit, they may take different ways."""
        if writes and self._ranks_part_ways:
            raise FsdpkitError(
                f"`{weight.name}` is gathered in 16 bits and changed in forward, which needs all ranks, but they take "
                "different ways through this model. Name its module in keep_fp32=."
            )
        if writes:
            wait_for_all_ranks("read a weight in fp32", weight.name)
        elif not self._ranks_part_ways and not all_ranks_come("read a weight in fp32", weight.name):
            self._ranks_part_ways = True
            logging.getLogger("fsdpkit").warning(
                f"fsdpkit: not every rank computes with `{weight.name}`, so from now on weights that are gathered in "
                "16 bits are used as such everywhere. Name a module in keep_fp32= to have its fp32 values."
            )
        return not self._ranks_part_ways

    def call(
        self,
        function: Callable[..., Any],
        args: Any,
        kwargs: Any,
        caller: Caller = Caller.MODEL,
        more_results: Callable[[], Any] | None = None,
    ) -> Any:
        """Run a method of the model, keeping the units that it reads gathered until it returns.

        `more_results` gives what else than its output backward may enter the call through.
        """
        if not self._calls and in_backward():
            self._backward_reads()  # so that this backward is known before any that it nests
        reads: Reads = {}
        self._calls.append(reads)
        outer, self._caller = self._caller, caller
        try:
            output = function(*args, **kwargs)
            if reads and caller is Caller.MODEL and not torch_private.in_functorch():
                output = map_tensors(self._own_storage, output)
        finally:
            self._calls.pop()
            self._caller = outer
        if reads and caller is not Caller.LOOKUP and (torch.is_grad_enabled() or torch_private.in_functorch()):
            self._await_backward(output if more_results is None else [output, more_results()], reads)
        return output

    @contextmanager
    def new_pass(self, entry: Hashable) -> Iterator[None]:
        self._backwards.clear()  # left over if a backward raised
        self.expire()
        self._cache.begin_run((entry, torch.is_grad_enabled()))
        if self.reduction.statistics.evaluating_with_drifted:
            self.reduction.agree_on_statistics()
        self.reduction.statistics.note_forward()
        self._calls.append({})
        try:
            yield
        finally:
            unseen = self._calls.pop()
            self._lent.clear()
            if torch.is_grad_enabled():
                self._pinned.update(unseen)
        self._cache.cancel_prefetch()
        if not torch.is_grad_enabled():
            self._cache.trim()

    def expire(self) -> None:
        """Note that any weight may change, so that no old copy is used."""
        self._lent.clear()
        self._cache.expire()

    def before_write(self, weight: "ShardedWeight") -> None:
        self._cache.cancel_prefetch()
        for debt in weight.unit.debts:
            debt.note_edit(weight)

    def after_write(self, weight: "ShardedWeight", whole: Tensor | None) -> None:
        """Bring the gathered copy up to date if the new values are at hand, which spares a gather of the unit."""
        unit = weight.unit
        if not isinstance(unit, ShardedUnit):
            if lent := self._lent.get(unit):
                lent.follow(weight, weight.shard.local.data.to(self.device))
        elif whole is not None and self._calls and self._cache.holds(unit):
            unit.unsharded[weight.index].data.copy_(whole)
        else:
            self._cache.expire(unit)

    def keep_for_backward(self, unit: Unit, result: Any) -> None:
        """For a result of the model's own code, which may reach the loss by another way than any call's output."""
        if isinstance(unit, ShardedUnit) and not torch_private.in_functorch():
            hook = partial(self._gather_if_released, unit, next(self._clock))
            for tensor in find_tensors(result, objects_deep=0):
                if (node := tensor.grad_fn) is not None:
                    node.register_prehook(hook)

    def on_gradients(self, weights: Sequence["ShardedWeight"], gradients: Gradients) -> None:
        """Those that come by another way than their unit's node. They are reduced with it, or when backward ends."""
        self._backward_reads()
        self.reduction.add(weights, gradients)

    def _in_use(self) -> set[Unit]:
        return {*self._pinned, *itertools.chain(*self._calls, *self._backwards.values())}

    @torch_private.never_traced
    def _own_storage(self, output: Tensor) -> Tensor:
        """An output such as `self.positions[:length]` would die with the unit that it views."""
        if isinstance(output, StandsForWeight):
            return output.parameter
        with torch_private.subclasses_off():
            aliases = output.layout is torch.strided and output.untyped_storage() in self._storages
        if aliases and isinstance(output, WholeView):
            return copy_as_gathered(output)
        return output.clone() if aliases else output

    @torch_private.never_traced  # tracing does not see the autograd nodes and views of the real tensors
    def _await_backward(self, results: Any, reads: Reads) -> None:
        if torch_private.in_functorch():  # whose tensors hide their nodes, and whose own backward runs no hook
            self._pinned.update(reads)
            return
        tensors = [results] if type(results) is Tensor else list(find_tensors(results))
        if not tensors and self._calls:  # the results went somewhere else: let the caller hold the units
            self._calls[-1].update(reads | self._calls[-1])
        hook = partial(self._before_backward_of, reads, next(self._clock))
        for tensor in tensors:
            # On the base, because writing in place to a view takes the view's own node out of the graph.
            if (node := torch_private.view_base(tensor).grad_fn) is not None:
                node.register_prehook(hook)

    def _before_backward_of(self, reads: Reads, returned: int, _gradients: object) -> None:
        needed = self._done_with_reads_after(returned)
        for unit, tick in reads.items():
            needed[unit] = min(tick, needed.get(unit, tick))
            self._cache.gather(unit)
        if torch.is_grad_enabled():  # create_graph=True: the graph of this backward uses them too
            self._pinned.update(reads)

    def _gather_if_released(self, unit: ShardedUnit, tick: int, _gradients: object) -> None:
        if not self._cache.holds(unit):
            self._backward_reads().setdefault(unit, tick)
            self._cache.gather(unit)

    def _on_unit_gradients(
        self, unit: Unit, lent: int, weights: Sequence["ShardedWeight"], gradients: Gradients
    ) -> None:
        self._done_with_reads_after(lent - 1)
        self.reduction.add(weights, gradients)
        if isinstance(unit, ShardedUnit):
            if unit not in self._in_use():
                self._cache.release(unit)
            self.reduction.reduce_early(unit, weights)

    def _done_with_reads_after(self, tick: int) -> Reads:
        needed = self._backward_reads()
        for unit in [unit for unit, read in needed.items() if read > tick]:
            del needed[unit]
        return needed

    def _backward_reads(self) -> Reads:
        backward = backward_id()
        if backward not in self._backwards:
            if not self._backwards:
                self._cache.begin_run("backward", prefetch=True)
                self.reduction.begin_backward()
            self._backwards[backward] = {}
            torch_private.after_backward(_AfterBackward(self, backward, torch_private.backward_keeps_graph()))
        return self._backwards[backward]

    def end_backward(self, backward: int, keeps_graph: bool) -> None:
        del self._backwards[backward]
        if self._backwards:
            return
        self._cache.cancel_prefetch()
        if not torch.is_grad_enabled():  # else create_graph=True, and another backward follows
            if not keeps_graph:
                self._pinned.clear()
            self._lent.clear()
            self._cache.trim()
        self._is_ending_backward = True
        try:
            self.reduction.end_backward()
        finally:
            self._is_ending_backward = False

    def forget_backward(self, backward: int) -> None:
        self._backwards.pop(backward, None)


class _AfterBackward:
    """Autograd calls this when backward ends. If backward raises, it only lets go of it."""

    def __init__(self, schedule: Schedule, backward: int, keeps_graph: bool) -> None:
        self._schedule, self._backward, self._keeps_graph = schedule, backward, keeps_graph

    def __call__(self) -> None:
        self._schedule.end_backward(self._backward, self._keeps_graph)

    def __del__(self) -> None:
        self._schedule.forget_backward(self._backward)
