"""Give the ranks' copies of a model the mean of their gradients after backward.

DDP would need every call to go through a wrapper, which a model that is changed in place does not have.

Note [Gradients of replicas]

Each rank's `.grad` is its own until it is averaged, which is at the end of a backward as a rule. A script could see
it before that in three ways, and each is closed:

- in a hook after accumulation: such hooks are held back until the gradients are averaged;
- under `no_sync`, or after a backward that raised: the first use of a `.grad` has them averaged;
- from `autograd.grad`: what the script then assigns to `.grad`, or writes to the weights, is averaged.

Under DDP a rank may look at its own gradients alone. A rank that waits in vain for the others goes on doing that.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.statistics import RunningStatistics
from fsdpkit.runtime.distributed.barrier import all_ranks_come, wait_for_all_ranks
from fsdpkit.runtime.parallel_model import GradientReduction
from fsdpkit.runtime.placement.buckets import GradientBuckets, average, in_buckets
from fsdpkit.runtime.placement.drift import Drift
from fsdpkit.runtime.placement.weights import gradient_of, set_gradient, watchers

_in_backward: "list[ref[ReplicaReduction]]" = []


class ReplicaReduction(GradientReduction):
    def __init__(self, home: torch.device, overlaps: bool, restyle: Callable[[], None]) -> None:
        """`overlaps` is for a copy that lies on one GPU. `restyle` is called when `needs_watching` may have changed."""
        self._home, self._overlaps, self._restyle = home, overlaps, restyle
        self.drift = Drift(home)
        self._hooked: dict[nn.Parameter, None] = {}
        self._hook_tables: list[dict[int, Any]] = []  # their hooks after accumulation
        self._trainable: list[bool] = []  # of each, when we last looked
        self._weights: dict[nn.Parameter, None] = {}  # those that train
        self._statistics = RunningStatistics([])
        self._lock = threading.RLock()  # backward runs on a thread for each GPU
        self._backward: int | None = None  # the one whose end we wait for
        self._changed: set[nn.Parameter] = set()  # gradients that have grown since the last finish()
        self._accumulates = False  # whether that one is a backward(), and no autograd.grad
        self._held_back: list[tuple[Callable[..., Any], nn.Parameter]] = []
        self._has_own_gradients = False  # from autograd.grad, since the last step
        self._is_alone = False
        # For the weights that backward is expected to reach. All ranks expect the same.
        self._buckets = GradientBuckets([])
        self._averaged_last: dict[nn.Parameter, None] = {}
        self._may_start_early = False
        watchers.add(self)

    @property
    def needs_watching(self) -> bool:
        return (bool(self._changed) or self._has_own_gradients) and self._backward is None and not self._is_alone

    def hook_into(self, weights: dict[nn.Parameter, None]) -> None:
        """Frozen ones too, which a script may unfreeze and use with no pass in between."""
        is_new, self._hooked = weights is not self._hooked, weights
        for weight in weights if is_new else ():
            is_hooked = self._note in (torch_private.gradient_hooks(weight)[1] or {}).values()
            if not is_hooked and (weight.is_floating_point() or weight.is_complex()):
                was_trainable = weight.requires_grad
                with torch.inference_mode(False):
                    weight.requires_grad_(True).register_hook(_Arrival(ref(self)))
                    weight.register_post_accumulate_grad_hook(self._note)
                    weight.requires_grad_(was_trainable)
        if is_new:
            self._trainable, tables = [], (torch_private.gradient_hooks(weight)[1] for weight in weights)
            self._hook_tables = [table for table in tables if table is not None]
        self._follow_freezing(keep={})

    def _follow_freezing(self, keep: dict[nn.Parameter, None]) -> None:
        if (trainable := [weight.requires_grad for weight in self._hooked]) != self._trainable:
            weights = {weight: None for weight in self._hooked if weight in keep or weight.requires_grad}
            self._trainable = trainable if len(weights) == sum(trainable) else []
            if weights.keys() != self._weights.keys():
                self._weights = weights
                self._expect(weights)

    def watch(self, weights: dict[nn.Parameter, None], norms: Sequence[nn.Module]) -> None:
        """Before each pass, since weights may have been unfrozen or replaced, and a backward may have failed."""
        self.abandon(self._backward)
        self.hook_into(weights)
        if len(self._statistics.norms) != len(norms):
            self._statistics = RunningStatistics(norms)
        # Its collectives would meet ours in another order on a rank that skips a layer.
        self._may_start_early = not any(isinstance(norm, nn.SyncBatchNorm) for norm in norms)
        self._statistics.note_forward()
        self._hold_hooks_back()

    @torch.no_grad()
    def finish(self) -> None:
        """Average the gradients that changed on any rank. A weight that no rank used keeps none, as on one GPU."""
        if self._has_own_gradients and self._backward is None and self._all_are_here():
            self._changed.update(self._weights)  # the script may have added them to `.grad` in place
        if not self._changed:
            return
        changed, self._changed = self._changed, set()
        had_none = {each for each in self._weights if gradient_of(each) is None and not self._buckets.holds(each)}
        late = self._buckets.collect()
        weights = list(self._weights)
        used = [weight in changed and weight not in had_none for weight in weights]
        users = torch.tensor(used, dtype=torch.float32).to(self._home, non_blocking=True)
        in_buckets([users, *self._statistics.take_drifted()], self._home, average)
        if not all(used):  # reading the counts stalls a GPU
            weights = [weight for weight, count in zip(weights, users.tolist(), strict=True) if count]
        for weight in had_none.difference(weights):
            set_gradient(weight, None)
        for weight in weights:
            if weight not in self._buckets.weights:
                if (gradient := gradient_of(weight)) is None:
                    set_gradient(weight, gradient := torch.zeros_like(weight))
                late.append(gradient)
        in_buckets(late, self._home, average)
        self._learn(dict.fromkeys(weights))
        self._restyle()

    def agree_before_saving(self) -> None:
        self.drift.remove_before_saving(list(self._hooked))
        if self._statistics.drifted:
            wait_for_all_ranks()
            in_buckets(self._statistics.take_drifted(), self._home, average)

    def after_update(self) -> None:
        self._has_own_gradients = False

    def before_gradient_use(self, weight: nn.Parameter) -> None:
        if self._changed and self.needs_watching and weight in self._weights and self._all_are_here():
            has_own, self._has_own_gradients = self._has_own_gradients, False
            self.finish()
            self._has_own_gradients = has_own
            self._restyle()

    def after_gradient_assignment(self, weight: nn.Parameter) -> None:
        if self._has_own_gradients and weight in self._weights and (gradient := gradient_of(weight)) is not None:
            if 0 in gradient.stride():  # autograd.grad may return an expanded tensor, which cannot be averaged in place
                set_gradient(weight, gradient.contiguous())
            self._changed.add(weight)

    def note_arrival(self) -> None:
        if self._backward is None:
            with self._lock:
                if self._backward is None:
                    self._backward = torch_private.backward_id()
                    _in_backward.append(ref(self))
                    torch_private.after_backward(_AfterBackward(self, self._backward))
                    with torch_private.subclasses_off():
                        self._follow_freezing(keep=self._weights)
                        self._hold_hooks_back()

    def end_backward(self) -> None:
        was_returned, self._accumulates = not self._accumulates, False
        if was_returned and not torch.is_grad_enabled():  # with a graph, they go into another backward
            self._has_own_gradients = self.drift.by_own_gradients = True
            self._expect({})
        elif not was_returned and (self.syncing or self._held_back):
            self.finish()
        self._stop_waiting()
        held_back, self._held_back = self._held_back, []
        for hook, weight in held_back:
            hook(weight)

    def abandon(self, backward: int | None) -> None:
        """After a backward that raised, the gradients that were on their way go back to their weights."""
        with self._lock:
            if backward is not None and backward == self._backward:
                self._buckets.take_back()
                self._accumulates, self._held_back = False, []
                self._stop_waiting()

    def _stop_waiting(self) -> None:
        self._backward = None
        _in_backward[:] = [other for other in _in_backward if other() not in (self, None)]
        self._restyle()

    def _all_are_here(self) -> bool:
        if not self._is_alone and not all_ranks_come("read gradients"):
            self._is_alone = True
            logging.getLogger("fsdpkit").warning(
                "fsdpkit: only some ranks use gradients that are not yet averaged. Each sees its own, as under DDP."
            )
        return not self._is_alone

    def _hold_hooks_back(self) -> None:
        for hooks in self._hook_tables:
            for key, hook in list(hooks.items()) if len(hooks) > 1 else ():
                if not isinstance(hook, _HeldBack) and hook != self._note:
                    hooks[key] = _HeldBack(ref(self), hook)

    def _learn(self, averaged: dict[nn.Parameter, None]) -> None:
        """Expect what two backwards in a row reached. The halves of a GAN take turns, so there it is nothing."""
        if averaged.keys() != self._buckets.weights.keys():
            self._expect(averaged if averaged.keys() == self._averaged_last.keys() else {})
        self._averaged_last = averaged

    def _expect(self, weights: Iterable[nn.Parameter]) -> None:
        self._buckets = GradientBuckets(list(weights) if self._overlaps else [])

    def _note(self, weight: nn.Parameter) -> None:
        self._accumulates = True
        self._changed.add(weight)
        if self._overlaps and torch.is_grad_enabled():  # create_graph=True, and a bucket would cut that graph
            self._overlaps = False
            self._expect({})
        # Of several models in one backward only the first starts early, which keeps the collectives in one order.
        if self.syncing and self._may_start_early and _in_backward and _in_backward[0]() is self:
            self._buckets.note(weight)


@dataclass(frozen=True)
class _Arrival:
    """A hook on a weight's gradient. `autograd.grad` runs it too, and no hook after accumulation."""

    reduction: "ref[ReplicaReduction]"
    __torch_unserializable__ = True  # or pickling the weight would warn of it

    def __call__(self, _gradient: Tensor) -> None:
        if (reduction := self.reduction()) is not None:
            reduction.note_arrival()


@dataclass(frozen=True)
class _HeldBack:
    """Takes the place of one of the script's hooks after accumulation."""

    reduction: "ref[ReplicaReduction]"
    hook: Callable[..., Any]

    def __call__(self, weight: nn.Parameter) -> None:
        if (reduction := self.reduction()) is None:
            self.hook(weight)
        else:
            reduction._held_back.append((self.hook, weight))


@dataclass(frozen=True)
class _AfterBackward:
    """Autograd calls this when backward ends. If backward raises, it only lets go of it."""

    reduction: ReplicaReduction
    backward: int

    def __call__(self) -> None:
        self.reduction.end_backward()

    def __del__(self) -> None:
        self.reduction.abandon(self.backward)
