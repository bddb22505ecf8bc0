"""A model of torch's caching allocator, after c10/cuda/CUDACachingAllocator.cpp and c10/core/AllocatorConfig.h.

Memory is reserved in segments, which are cut into blocks. A freed block merges with its free neighbours and
serves later requests of its own stream. Segments go back to the driver only when it has nothing left.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from dataclasses import dataclass

from fsdpkit.simulator.hardware import MIB

GRAIN = 512
_SMALL = 1 * MIB
_SMALL_SEGMENT = 2 * MIB
_MEDIUM = 10 * MIB
_MEDIUM_SEGMENT = 20 * MIB

Pool = list[tuple[int, int, "Block"]]  # free blocks, by size and then address


@dataclass(eq=False, slots=True)
class Block:
    address: int
    size: int
    pool: Pool
    is_free: bool = False
    before: "Block | None" = None
    after: "Block | None" = None


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class CachingAllocator:
    def __init__(self, capacity: int, expandable: bool = False, may_overdraw: bool = False) -> None:
        self.capacity, self._may_overdraw = capacity, may_overdraw
        self.allocated = self.reserved = self.retries = 0
        self.pinned_down = 0  # the segments that hold a live block, which emptying the cache cannot give back
        # Expandable segments map and unmap pages anywhere, so gaps are taken to cost nothing.
        self._expandable = expandable
        self._pools: dict[tuple[int, bool], Pool] = defaultdict(list)
        self._next_address = 0

    def allocate(self, nbytes: int, stream: int = 0) -> Block | None:
        """None if the GPU is full."""
        size = _round_up(nbytes, GRAIN)
        is_small = size <= _SMALL
        pool = self._pools[stream, is_small]
        if self._expandable:
            return self._map_pages(size, pool)
        position = bisect_left(pool, (size,))
        block = pool.pop(position)[2] if position < len(pool) else self._new_segment(size, pool)
        if block is None:
            return None
        if not (block.before or block.after):
            self.pinned_down += block.size
        spare = block.size - size
        if spare >= GRAIN if is_small else spare > _SMALL:
            rest = Block(block.address + size, spare, pool, True, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            insort(pool, (spare, rest.address, rest))
        block.is_free = False
        self.allocated += block.size
        return block

    def free(self, block: Block) -> None:
        self.allocated -= block.size
        if self._expandable:
            return
        pool = block.pool
        if (before := block.before) and before.is_free:
            del pool[bisect_left(pool, (before.size, before.address))]
            block.address, block.size, block.before = before.address, before.size + block.size, before.before
            if block.before:
                block.before.after = block
        if (after := block.after) and after.is_free:
            del pool[bisect_left(pool, (after.size, after.address))]
            block.size, block.after = block.size + after.size, after.after
            if block.after:
                block.after.before = block
        if not (block.before or block.after):
            self.pinned_down -= block.size
        block.is_free = True
        insort(pool, (block.size, block.address, block))

    def empty_cache(self) -> None:
        if self._expandable:
            self.reserved = min(self.capacity, _round_up(self.allocated, _MEDIUM_SEGMENT))
        for pool in self._pools.values():
            self.reserved -= sum(size for size, _, block in pool if not (block.before or block.after))
            pool[:] = [entry for entry in pool if entry[2].before or entry[2].after]

    def _new_segment(self, size: int, pool: Pool) -> Block | None:
        if size <= _SMALL:
            size = _SMALL_SEGMENT
        else:
            size = _MEDIUM_SEGMENT if size < _MEDIUM else _round_up(size, _SMALL_SEGMENT)
        if self.reserved + size > self.capacity:
            self.retries += 1
            self.empty_cache()
            if self.reserved + size > self.capacity and not self._may_overdraw:
                return None
        self.reserved += size
        self._next_address += size
        return Block(self._next_address - size, size, pool)

    def _map_pages(self, size: int, pool: Pool) -> Block | None:
        if self.allocated + size > self.capacity and not self._may_overdraw:
            return None
        self.allocated += size
        self.reserved = max(
            self.reserved, self.allocated, min(self.capacity, _round_up(self.allocated, _MEDIUM_SEGMENT))
        )
        return Block(0, size, pool)
