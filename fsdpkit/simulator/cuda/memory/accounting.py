"""Each GPU's memory: who holds it, its peak, and torch's error when it is full."""

import itertools
import os
import re
import threading
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fsdpkit.simulator.cuda import devices
from fsdpkit.simulator.cuda.api import streams
from fsdpkit.simulator.cuda.memory.allocator import Block, CachingAllocator
from fsdpkit.simulator.hardware import Gpu, format_bytes
from fsdpkit.simulator.outcome import Cause, Site, Usage, Use
from fsdpkit.simulator.process.failures import refusal
from fsdpkit.simulator.process.link import SIMULATION, note
from fsdpkit.simulator.process.sites import user_site


@dataclass(eq=False, slots=True)
class Allocation:
    memory: "Memory"
    block: Block
    size: int
    serial: int
    use: Use  # corrected once the tensor turns out to be a weight, a gradient or optimizer state


class _Phase(threading.local):
    in_optimizer = False


phase = _Phase()
# Tensors die at any moment, even in the middle of an allocation, so they only queue up here.
freed: deque[Allocation] = deque()
clock = itertools.count()
_lock = threading.RLock()
_memories: dict[int, "Memory"] = {}


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _likely_use() -> Use:
    recomputing = torch.is_grad_enabled()
    return Use.TEMPORARIES if phase.in_optimizer or (not recomputing and in_backward()) else Use.ACTIVATIONS


class Memory:
    def __init__(self, gpu: int, hardware: Gpu | None = None) -> None:
        self.gpu, self.hardware = gpu, hardware or devices.hardware(gpu)
        options = os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
        expandable = bool(re.search(r"expandable_segments\s*:\s*True", options))
        if options and not expandable:
            note(f"The allocator's options are not modelled: {options}")
        self.allocator = CachingAllocator(
            self.hardware.memory - self.hardware.context_bytes, expandable, SIMULATION.alone
        )
        self.history: list[tuple[int, int]] | None = None  # if set, gets the moment and the total of each allocation
        # These two are the script's to reset. The run's own peaks are below.
        self.max_allocated = self.max_reserved = 0
        self.failures = self.peak_pinned_down = 0
        self._peak_allocated = self._peak_reserved = 0
        self._peak_site: Site | None = None
        self._serial = self._peak_serial = 0
        self._live: set[Allocation] = set()
        self._freed_since_peak: list[Allocation] = []  # with the living, these are what made up the peak
        self._workspaces: set[tuple[bool, int]] = set()

    def allocate(self, nbytes: int, use: Use | None = None) -> Allocation:
        with _lock:
            settle()
            allocator = self.allocator
            block = allocator.allocate(nbytes, streams.current.by_gpu.get(self.gpu, 0))
            if block is None:
                raise self._out_of_memory(nbytes)
            self._serial += 1
            allocation = Allocation(self, block, block.size, self._serial, use or _likely_use())
            self._live.add(allocation)
            if self.history is not None:
                self.history.append((next(clock), allocator.allocated))
            self.peak_pinned_down = max(self.peak_pinned_down, allocator.pinned_down, allocator.allocated)
            if allocator.reserved > self.max_reserved:
                self.max_reserved = allocator.reserved
                self._peak_reserved = max(self._peak_reserved, allocator.reserved)
            if allocator.allocated > self.max_allocated:
                self.max_allocated = allocator.allocated
                if allocator.allocated > self._peak_allocated:
                    self._peak_allocated, self._peak_serial = allocator.allocated, self._serial
                    self._peak_site = user_site()
                    self._freed_since_peak.clear()
            return allocation

    def borrow(self, nbytes: int) -> None:
        """Scratch space that a kernel frees before it returns."""
        freed.append(self.allocate(nbytes, Use.TEMPORARIES))

    def need_blas_workspace(self) -> None:
        key = (in_backward(), streams.current.by_gpu.get(self.gpu, 0))  # on a GPU, backward has its own thread
        if key not in self._workspaces and self.hardware.workspace_bytes:
            self._workspaces.add(key)
            self.allocate(self.hardware.workspace_bytes, Use.TEMPORARIES)

    def release(self, allocation: Allocation) -> None:
        self._live.remove(allocation)
        self.allocator.free(allocation.block)
        if allocation.serial <= self._peak_serial:
            self._freed_since_peak.append(allocation)

    def usage(self) -> Usage:
        uses: Counter[Use] = Counter()
        with _lock:
            for allocation in (*self._live, *self._freed_since_peak):
                if allocation.serial <= self._peak_serial:
                    uses[allocation.use] += allocation.size
        number = devices.cluster_number(self.gpu)
        return Usage(number, self.hardware, self._peak_allocated, self._peak_reserved, dict(uses), self._peak_site, 1)

    @property
    def free_bytes(self) -> int:
        return self.hardware.memory - self.hardware.context_bytes - self.allocator.reserved

    def _out_of_memory(self, nbytes: int) -> torch.OutOfMemoryError:
        self.failures += 1
        allocated, reserved = self.allocator.allocated, self.allocator.reserved
        message = (
            f"CUDA out of memory. Tried to allocate {format_bytes(nbytes)}. GPU {self.gpu} has a total capacity of "
            f"{format_bytes(self.hardware.memory)} of which {format_bytes(self.free_bytes)} is free. "
            f"{format_bytes(allocated)} is allocated by PyTorch, and {format_bytes(reserved - allocated)} is "
            "reserved by PyTorch but unallocated."
        )
        return refusal(torch.OutOfMemoryError(message), Cause.MEMORY)


def settle() -> None:
    with _lock:
        while freed:
            allocation = freed.popleft()
            allocation.memory.release(allocation)


def of(gpu: int) -> Memory:
    if gpu not in _memories:
        _memories.setdefault(gpu, Memory(gpu))
    return _memories[gpu]


def start_afresh(gpus: Sequence[Gpu]) -> list[Memory]:
    """Empty GPUs for a new trial. Tensors from before no longer count."""
    _memories.clear()
    _memories.update({index: Memory(index, gpu) for index, gpu in enumerate(gpus)})
    return in_use()


def in_use() -> list[Memory]:
    settle()
    return list(_memories.values())


def empty_cache() -> None:
    with _lock:
        for memory in in_use():
            memory.allocator.empty_cache()
