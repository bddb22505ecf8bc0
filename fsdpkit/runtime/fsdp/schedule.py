"""Gather a unit when the model reads one of its weights, and again when backward comes back to that read.

    forward    read w ──▶ gather ──▶ ... the reading call returns ──▶ the unit may be released
    backward   that call's output gets a gradient ──▶ gather ──▶ ... all uses done ──▶ reduce, release

A pass is the outermost call into the model. Reads and returns are stamped with a tick. Autograd runs
nodes in the reverse of their making, so once it reaches a call's output, all later reads are done with.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.nested import find_tensors, map_tensors
from fsdpkit.runtime.fsdp.gather_cache import GatherCache
from fsdpkit.runtime.fsdp.reduction import Reduction
from fsdpkit.runtime.fsdp.units import Gradients, Replicas, ShardedUnit, Unit
from fsdpkit.runtime.fsdp.unsharded import Loan
from fsdpkit.runtime.torch_private import NOT_IN_BACKWARD, backward_id

Reads = dict[ShardedUnit, int]  # the tick of the first read of each unit


class Schedule:
    def __init__(
        self,
        units: Sequence[ShardedUnit],
        replicas: Replicas,
        reduction: Reduction,
        idle_bytes: int,
        device: torch.device,
    ) -> None:
        homes: list[Unit] = [*units, replicas]
        self._slots = {id(p): (unit, index) for unit in homes for index, p in enumerate(unit.parameters)}
        self._storages = {whole.untyped_storage() for unit in units for whole in unit.wholes}
        self._reduction = reduction
        self._residency = GatherCache(idle_bytes, reduction.lockstep, self._in_use, self._keep_edits)
        self._device_type = device.type
        self._clock = itertools.count()
        self._loans: dict[Unit, Loan] = {}
        self._calls: list[Reads] = []  # the running calls, outermost first
        self._backwards: dict[int, Reads] = {}  # what each running backward() still needs
        self._pinned: set[ShardedUnit] = set()  # needed by a graph whose backward we will not see coming

    @property
    def computing(self) -> bool:
        """In a pass, or in backward, where activation checkpointing runs parts of one again."""
        return bool(self._calls) or backward_id() != NOT_IN_BACKWARD

    def manages(self, parameter: object) -> bool:
        return id(parameter) in self._slots

    def read(self, parameter: nn.Parameter) -> torch.Tensor:
        """The whole of a weight, in a dtype that the caller can compute with."""
        unit, index = self._slots[id(parameter)]
        tick = next(self._clock)
        if isinstance(unit, ShardedUnit):
            (self._calls[-1] if self._calls else self._backward_reads()).setdefault(unit, tick)
            self._residency.gather(unit)
        loan = self._loans.get(unit)
        if loan is None or (torch.is_grad_enabled() and loan.wholes[index].requires_grad != parameter.requires_grad):
            loan = self._lend(unit, tick)
        whole = loan.wholes[index]
        if whole.dtype in (torch.bfloat16, torch.float16) and not torch.is_autocast_enabled(self._device_type):
            return loan.in_fp32(index)  # the model turned autocast off, and expects its fp32 weight
        return whole

    def call(
        self, function: Callable[..., Any], args: Any, kwargs: Any, results: Callable[[Any], Any] | None = None
    ) -> Any:
        """Run a method of the model, keeping the units that it reads gathered until it returns.

        `results` turns the output into all that backward may enter the call through, or None if it needs no weight.
        """
        if not self._calls and backward_id() != NOT_IN_BACKWARD:
            self._backward_reads()  # so that this backward is known before any that it nests
        reads: Reads = {}
        self._calls.append(reads)
        try:
            output = function(*args, **kwargs)
            if reads:
                output = map_tensors(self._own_storage, output)
        finally:
            self._calls.pop()
        if reads and torch.is_grad_enabled():
            self._await_backward(output, results, reads)
        return output

    @contextmanager
    def new_pass(self, entry: Hashable) -> Iterator[None]:
        self._backwards.clear()  # left over if a backward raised
        self.expire()
        self._residency.begin_run((entry, torch.is_grad_enabled()))
        if self._reduction.statistics.evaluating_with_drifted:
            self._reduction.agree_on_statistics()
        self._reduction.statistics.note_forward()
        self._calls.append({})
        try:
            yield
        finally:
            unseen = self._calls.pop()
            self._end_loans()
            if torch.is_grad_enabled():
                self._pinned.update(unseen)
        self._residency.cancel_prefetch()
        if not torch.is_grad_enabled():
            self._residency.trim()

    def expire(self, parameter: nn.Parameter | None = None) -> None:
        """Note that a master weight, or any, is about to change, so that no old copy is used."""
        if parameter is None:
            self._end_loans()
            self._residency.expire()
        else:
            unit, _ = self._slots[id(parameter)]
            self._keep_edits(unit)
            self._residency.expire(unit)

    def _lend(self, unit: Unit, tick: int) -> Loan:
        if unit in self._loans and isinstance(unit, ShardedUnit):
            unit.gather()  # has FSDP look again at which weights are frozen
        self._keep_edits(unit)
        track = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(track):
            loan = self._loans[unit] = Loan(unit, partial(self._on_gradients, unit, tick))
        return loan

    def _keep_edits(self, unit: Unit) -> None:
        if loan := self._loans.get(unit):
            loan.keep_edits()

    def _end_loans(self) -> None:
        while self._loans:
            self._loans.popitem()[1].keep_edits()

    def _in_use(self) -> set[Unit]:
        return {*self._pinned, *itertools.chain(*self._calls, *self._backwards.values())}

    @torch.compiler.disable
    def _own_storage(self, output: torch.Tensor) -> torch.Tensor:
        """An output such as `self.positions[:length]` would die with the unit that it views."""
        aliases = output.layout is torch.strided and output.untyped_storage() in self._storages
        return output.clone() if aliases else output

    @torch.compiler.disable  # tracing does not see the autograd nodes and views of the real tensors
    def _await_backward(self, output: Any, results: Callable[[Any], Any] | None, reads: Reads) -> None:
        if (found := results(output) if results else [output]) is None:
            return
        tensors = list(find_tensors(found))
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
            self._residency.gather(unit)
        if torch.is_grad_enabled():  # create_graph=True: the graph of this backward uses them too
            self._pinned.update(reads)

    def _on_gradients(self, unit: Unit, lent: int, gradients: Gradients, wanted: list[bool]) -> None:
        self._done_with_reads_after(lent - 1)
        if isinstance(unit, ShardedUnit) and unit not in self._in_use():
            self._residency.release(unit)
        self._reduction.add(unit, gradients, wanted)

    def _done_with_reads_after(self, tick: int) -> Reads:
        needed = self._backward_reads()
        for unit in [unit for unit, read in needed.items() if read > tick]:
            del needed[unit]
        return needed

    def _backward_reads(self) -> Reads:
        backward = backward_id()
        if backward not in self._backwards:
            if not self._backwards:
                self._residency.begin_run("backward", prefetch=True)
            self._backwards[backward] = {}
            torch_private.after_backward(partial(self._after_backward, backward))
        return self._backwards[backward]

    def _after_backward(self, backward: int) -> None:
        del self._backwards[backward]
        if self._backwards:
            return
        self._residency.cancel_prefetch()
        if not torch.is_grad_enabled():  # else create_graph=True, and another backward follows
            self._pinned.clear()
            self._end_loans()
            self._residency.trim()
        self._reduction.end_backward()
