"""Keep plain memory equal to a sharded tensor, where on one device the two would be the same memory.

That is so after `weight.data = flat[:n].view_as(weight)` or `plain.data = weight.data`. The script has other views of
that memory, which cannot be found. So for as long as it lives, each rank looks for changes to its own rows before it
uses the shard, and all ranks gather into it after they have changed the shard.
"""

from typing import Any
from weakref import ref

import torch
from torch import Tensor

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.distributed.agreement import mean_over_ranks
from fsdpkit.runtime.distributed.barrier import all_ranks_come
from fsdpkit.runtime.fsdp.tensors.shard import Shard


class _Mirror:
    def __init__(self, plain: Tensor, shard: Shard) -> None:
        self._storage: Any = plain.untyped_storage()  # kept until its last changes have been taken
        self._geometry = plain.storage_offset(), plain.shape, plain.stride()
        self._shard, self._last_seen = ref(shard), shard.layout.my_rows(plain.detach()).clone()

    def _plain(self) -> Tensor:
        return self._last_seen.new_empty(0).set_(self._storage, *self._geometry)  # type: ignore[call-overload]

    @torch.no_grad()
    def take_changes(self) -> None:
        if (shard := self._shard()) is not None:
            is_abandoned = torch_private.storage_users(self._plain()) == 1
            rows = shard.layout.my_rows(self._plain())
            shard.local.data.copy_(torch.where(rows != self._last_seen, rows, shard.local))
            self._last_seen.copy_(rows)
            if is_abandoned:
                shard.before_use = self._storage = None

    @torch.no_grad()
    def give_changes(self) -> None:
        """Ranks let go of the memory at different times, so they stop coming here only when all of them have."""
        if (shard := self._shard()) is None:
            return
        layout, is_needed = shard.layout, self._storage is not None
        if layout.parts > 1:
            own = torch.tensor(float(is_needed))
            all_came = all_ranks_come("share memory", str(tuple(layout.shape)))
            is_needed = all_came and bool(mean_over_ranks(own, layout.mesh.device_type) > 0)
        if not is_needed:
            shard.before_use = shard.after_change = None
            return
        whole = layout.gather(shard.local)
        if self._storage is not None:
            self._plain().copy_(whole)
            self._last_seen.copy_(shard.local)


def mirror(plain: Tensor, shard: Shard) -> None:
    """`plain` has the values of `shard`. On another device, it would be a copy without a recipe too."""
    if plain.device == shard.local.device and plain.is_contiguous():
        kept = _Mirror(plain, shard)
        shard.before_use, shard.after_change = kept.take_changes, kept.give_changes
