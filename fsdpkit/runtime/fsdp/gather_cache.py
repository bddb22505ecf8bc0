"""Which units are gathered: keep the recent ones within a budget, and fetch the next one early."""

from collections.abc import Callable, Collection, Hashable

import torch

from fsdpkit.runtime.fsdp.collective_order import CollectiveOrder
from fsdpkit.runtime.fsdp.units import ShardedUnit, Unit


class GatherCache:
    def __init__(
        self,
        idle_bytes: int,
        order: CollectiveOrder,
        in_use: Callable[[], Collection[Unit]],
    ) -> None:
        self._idle_bytes = idle_bytes
        self._order = order
        self._in_use = in_use
        self._gathered: dict[ShardedUnit, None] = {}  # from least to most recently used
        self._stale: set[Unit] = set()
        self._prefetched: ShardedUnit | None = None
        # A run is one forward or backward. It most likely gathers what the last of its kind did.
        self._runs: dict[Hashable, list[ShardedUnit]] = {}
        self._expected: list[ShardedUnit] = []
        self._so_far: list[ShardedUnit] = []

    def begin_run(self, kind: Hashable, prefetch: bool = False) -> None:
        self.cancel_prefetch()
        self._expected, self._so_far = self._runs.get(kind, []), []
        self._runs[kind] = self._so_far
        if prefetch:
            self._prefetch_next()

    def gather(self, unit: ShardedUnit) -> None:
        if unit in self._stale:
            self.release(unit)
        if unit in self._gathered:
            self._gathered[unit] = self._gathered.pop(unit)
            return
        if self._prefetched is not unit:
            self.cancel_prefetch()
        self._prefetched = None
        self.trim(self._idle_bytes)
        with torch.inference_mode(False):  # the buffers outlive an evaluation
            unit.gather()
        self._gathered[unit] = None
        self._order.note(unit)
        position = len(self._so_far)
        self._so_far.append(unit)
        if self._expected[position : position + 1] == [unit]:
            self._prefetch_next()

    def holds(self, unit: Unit) -> bool:
        """Whether it is gathered, and up to date."""
        return unit in self._gathered and unit not in self._stale

    def release(self, unit: ShardedUnit) -> None:
        self._stale.discard(unit)
        if unit in self._gathered:
            del self._gathered[unit]
            unit.release()

    def trim(self, budget: int = 0) -> None:
        """Release idle units, but for the most recent that fit `budget`."""
        in_use = self._in_use()
        for unit in reversed([unit for unit in self._gathered if unit not in in_use]):
            if unit.gathered_bytes <= budget and unit not in self._stale:
                budget -= unit.gathered_bytes
            else:
                self.release(unit)

    def expire(self, unit: Unit | None = None) -> None:
        """Note that the local shards of `unit`, or of all units, may change."""
        self.cancel_prefetch()
        self._stale.update(gathered for gathered in self._gathered if unit in (None, gathered))

    def cancel_prefetch(self) -> None:
        if self._prefetched is not None:
            unit, self._prefetched = self._prefetched, None
            with torch.inference_mode(False):
                unit.gather()
            unit.release()

    def _prefetch_next(self) -> None:
        for unit in self._expected[len(self._so_far) :][:1]:
            if unit not in self._gathered:
                with torch.inference_mode(False):
                    unit.start_gather()
                self._prefetched = unit
