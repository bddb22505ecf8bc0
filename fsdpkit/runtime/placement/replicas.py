"""Keep the ranks' copies of a model equal: the same start, and the mean of their gradients after backward.

DDP would need every call to go through a wrapper, which a model that is changed in place does not have.
"""

from collections.abc import Iterable, Sequence
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.statistics import RunningStatistics
from fsdpkit.runtime.common.syncing import Syncing
from fsdpkit.runtime.distributed.barrier import wait_for_all_ranks
from fsdpkit.runtime.distributed.ranks import rank_and_count
from fsdpkit.runtime.placement.buckets import GradientBuckets, in_buckets

_in_backward: "list[ref[ReplicaReduction]]" = []


class ReplicaReduction(Syncing):
    def __init__(self, home: torch.device, overlaps: bool) -> None:
        """`overlaps` is for a copy that lies on one GPU."""
        self._home, self._overlaps = home, overlaps
        self._weights: dict[nn.Parameter, None] = {}
        self._statistics = RunningStatistics([])
        self._queued = False
        self._changed: set[nn.Parameter] = set()  # gradients that have grown since the last finish()
        # For the weights that backward is expected to reach. All ranks expect the same.
        self._buckets = GradientBuckets([])
        self._averaged_last: dict[nn.Parameter, None] = {}
        self._may_start_early = False

    def watch(self, weights: Iterable[nn.Parameter], norms: Sequence[nn.Module]) -> None:
        """Before each pass, since weights may have been unfrozen or replaced, and a backward may have failed."""
        known, self._weights = self._weights, {weight: None for weight in weights if weight.requires_grad}
        if known.keys() != self._weights.keys():
            for weight in self._weights:
                if weight not in known and self._note not in torch_private.gradient_hooks(weight)[1]:
                    weight.register_post_accumulate_grad_hook(self._note)
            self._expect(self._weights)
        if self._statistics.norms is not norms:
            self._statistics = RunningStatistics(norms)
            # Its collectives would meet ours in another order on a rank that skips a layer.
            self._may_start_early = not any(isinstance(norm, nn.SyncBatchNorm) for norm in norms)
        self._statistics.note_forward()
        if self._queued:
            self._dequeue()
            self._buckets.begin()

    @torch.no_grad()
    def finish(self) -> None:
        """Average the gradients that changed on any rank. A weight that no rank used keeps none, as on one GPU."""
        self._dequeue()
        if not self._changed:
            return
        changed, self._changed = self._changed, set()
        had_none = {weight for weight in self._weights if weight.grad is None and not self._buckets.holds(weight)}
        late = self._buckets.collect()
        weights = list(self._weights)
        used = [weight in changed and weight not in had_none for weight in weights]
        users = torch.tensor(used, dtype=torch.float32).to(self._home, non_blocking=True)
        in_buckets([users, *self._statistics.take_drifted()], self._home, _average)
        if not all(used):  # reading the counts stalls a GPU
            weights = [weight for weight, count in zip(weights, users.tolist(), strict=True) if count]
        for weight in had_none.difference(weights):
            weight.grad = None
        for weight in weights:
            if weight not in self._buckets.weights:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                late.append(weight.grad)
        in_buckets(late, self._home, _average)
        self._learn(dict.fromkeys(weights))

    def agree_on_statistics(self) -> None:
        """For forwards that no backward followed."""
        if self._statistics.drifted:
            wait_for_all_ranks()
            in_buckets(self._statistics.take_drifted(), self._home, _average)

    def _learn(self, averaged: dict[nn.Parameter, None]) -> None:
        """Expect what two backwards in a row reached. The halves of a GAN take turns, so there it is nothing."""
        if averaged.keys() != self._buckets.weights.keys():
            self._expect(averaged if averaged.keys() == self._averaged_last.keys() else {})
        self._averaged_last = averaged

    def _expect(self, weights: Iterable[nn.Parameter]) -> None:
        self._buckets = GradientBuckets(list(weights) if self._overlaps else [])

    def _note(self, weight: nn.Parameter) -> None:
        self._changed.add(weight)
        if self._overlaps and torch.is_grad_enabled():  # create_graph=True, and a bucket would cut that graph
            self._overlaps = False
            self._expect({})
        if not self.syncing:
            return
        if not self._queued:
            self._queued = True
            _in_backward.append(ref(self))
            torch_private.after_backward(self.finish)
        # Of several models in one backward only the first starts early, which keeps the collectives in one order.
        if self._may_start_early and _in_backward[0]() is self:
            self._buckets.note(weight)

    def _dequeue(self) -> None:
        self._queued = False
        _in_backward[:] = [other for other in _in_backward if other() not in (self, None)]


def take_first_ranks(tensors: Iterable[Tensor], home: torch.device) -> None:
    if rank_and_count()[1] > 1:
        dense = [tensor for tensor in tensors if tensor.layout is torch.strided]
        # As bytes: no backend takes every dtype.
        in_buckets(dense, home, lambda flat: dist.broadcast(flat.view(torch.uint8), src=0))


def _average(flat: Tensor) -> None:
    dist.all_reduce(flat.div_(dist.get_world_size()))
