"""Keep the ranks' copies of the weights equal when a script changes them by hand.

An optimizer gives every rank the same update. An initialiser after the recipe draws other numbers on each rank,
unless they share a seed, and an update from `autograd.grad` follows each rank's own batch. So before the next pass
that trains, ranks whose weights were written to compare them. Where they differ they take rank 0's values, or in the
second case the mean, which is the update for the whole batch.
"""

import logging
from collections.abc import Collection, Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.distributed.agreement import as_bytes, mean_over_ranks
from fsdpkit.runtime.distributed.barrier import all_ranks_come
from fsdpkit.runtime.distributed.ranks import rank_and_count
from fsdpkit.runtime.placement.buckets import in_buckets


class Drift:
    def __init__(self, home: torch.device) -> None:
        self.by_own_gradients = False
        self._home = home
        self._writes: dict[int, int] = {}  # by the weight's id, as torch had counted them when the ranks last agreed
        self._first_checksums: dict[Tensor, Tensor] = {}  # for writes through `.data`, which it does not count
        self._is_alone = False

    def begin(self, weights: Sequence[nn.Parameter]) -> None:
        """The ranks have just taken rank 0's weights."""
        self.note_update(weights)
        self._first_checksums = {weight: _checksum(weight) for weight in weights}

    def note_update(self, weights: Collection[Tensor]) -> None:
        self._writes.update(zip(map(id, weights), map(torch_private.write_count, weights), strict=True))

    def remove(self, weights: Sequence[nn.Parameter]) -> None:
        if self._is_alone or not (self.by_own_gradients or self._were_written(weights)):
            return
        takes_mean, self.by_own_gradients = self.by_own_gradients, False
        if not all_ranks_come("compare weights"):
            self._is_alone = True
            logging.getLogger("fsdpkit").warning(
                "fsdpkit: only some ranks have changed the weights by hand. Each keeps its own, as under DDP."
            )
            return
        if takes_mean:
            for weight in (weight for weight in weights if weight.requires_grad):
                weight.data.copy_(mean_over_ranks(weight, self._home))
        own = torch.stack([_checksum(weight).to(self._home) for weight in weights])
        differs = mean_over_ranks((own != mean_over_ranks(own, self._home)).any(dim=1).float(), self._home).tolist()
        take_first_ranks([weight.data for weight, share in zip(weights, differs, strict=True) if share], self._home)
        self.note_update(weights)

    def remove_before_saving(self, weights: Sequence[nn.Parameter]) -> None:
        """Only what `autograd.grad` has caused. A script may put other weights in on rank 0 alone, to save those."""
        if self.by_own_gradients:
            self.remove(weights)

    def _were_written(self, weights: Sequence[nn.Parameter]) -> bool:
        first, self._first_checksums = self._first_checksums, {}
        counts = list(map(torch_private.write_count, weights))
        if list(map(self._writes.setdefault, map(id, weights), counts)) != counts:
            return True
        changes = [(_checksum(weight).to(self._home) - old.to(self._home)).abs() for weight, old in first.items()]
        return bool(changes) and bool(torch.stack(changes).max() > 0)


def take_first_ranks(tensors: Iterable[Tensor], home: torch.device) -> None:
    if rank_and_count()[1] > 1:
        dense = [tensor for tensor in tensors if tensor.layout is torch.strided]
        in_buckets(dense, home, lambda flat: dist.broadcast(as_bytes(flat), src=0))


@torch.no_grad()
def _checksum(weight: Tensor) -> Tensor:
    with torch_private.subclasses_off():
        values = torch.view_as_real(weight) if weight.is_complex() else weight
        values = values if values.is_floating_point() else values.float()
        return torch.stack([values.sum().float(), torch.linalg.vector_norm(values).float()])
