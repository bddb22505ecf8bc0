"""CUDA's random generators: a seed and an offset, apart from the CPU's. The numbers are not those of a real GPU."""

import contextlib
import os
import struct
import threading
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from fsdpkit.simulator.cuda import devices
from fsdpkit.simulator.cuda.devices import HOST
from fsdpkit.simulator.cuda.memory import storages
from fsdpkit.simulator.cuda.ops.calls import clue_about
from fsdpkit.simulator.outcome import Cause
from fsdpkit.simulator.process.failures import refusal
from fsdpkit.simulator.process.patching import around

_CpuGenerator = torch.Generator
_DEFAULT_SEED = 67280421310721  # c10/core/GeneratorImpl.h
_STATE = struct.Struct("<QQ")
_ODD_MIXER = 0x9E3779B97F4A7C15
_lock = threading.RLock()
# A generator comes back from C++ as a plain one.
_by_address: WeakValueDictionary[int, "CudaGenerator"] = WeakValueDictionary()


class CudaGenerator(_CpuGenerator):
    """After aten/src/ATen/cuda/CUDAGeneratorImpl.cpp."""

    def __new__(cls, gpu: int) -> "CudaGenerator":
        return super().__new__(cls)

    def __init__(self, gpu: int) -> None:
        self._gpu, self._seed, self._offset = gpu, _DEFAULT_SEED, 0
        _by_address[self._cdata] = self  # type: ignore[attr-defined]

    device = property(lambda self: devices.face(self._gpu))  # type: ignore[assignment]

    def manual_seed(self, seed: int) -> "CudaGenerator":
        self._seed, self._offset = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(int.from_bytes(os.urandom(6), "little"))._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "CudaGenerator":
        self._offset = offset
        return self

    def get_state(self) -> Tensor:
        return torch.tensor(list(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Tensor) -> "CudaGenerator":
        _require_host_state(state)
        if state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaGenerator, (self._gpu,), vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    def next_seed(self) -> int:
        self._offset += 4
        mixed = (self._seed + (self._offset - 4) * _ODD_MIXER) % 2**64
        return mixed if self._offset == 4 else mixed ^ mixed >> 32  # the CPU's generator reads the low half alone


def _require_host_state(state: Tensor) -> None:
    """aten/src/ATen/core/Generator.h, check_rng_state."""
    if isinstance(state, Tensor) and (state.is_cuda or state.dtype != torch.uint8):
        with storages.unobserved():
            clue = clue_about("new_state", state, Cause.DEVICE)
        raise refusal(TypeError("RNG state must be a torch.ByteTensor"), Cause.DEVICE, [clue])


def next_seed(gpu: int) -> int:
    return torch.cuda.default_generators[gpu].next_seed()  # type: ignore[attr-defined]


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Let CPU kernels draw from `seed`, and leave the CPU's own sequence where it was. Call below the simulator."""
    with _lock:
        state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.default_generator.set_state(state)


def drawing(gpu: int, kwargs: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """For a random operator. aten/src/ATen/core/Generator.h, check_generator."""
    given = kwargs.get("generator")
    generator = given and _by_address.get(given._cdata)
    if given is not None and (generator is None) != (gpu == HOST):
        wanted, found = ("cpu", "cuda") if gpu == HOST else ("cuda", "cpu")
        raise refusal(
            RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'"), Cause.DEVICE
        )
    if gpu == HOST:
        return contextlib.nullcontext()
    if generator is None:
        return seeded(next_seed(gpu))
    kwargs["generator"] = None
    return seeded(generator.next_seed())


class _AnyGenerator(type(_CpuGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _CpuGenerator)

    def __call__(cls, device: Any = "cpu") -> Any:
        gpu = devices.gpu_of(devices.inward(device))
        return _CpuGenerator(device) if gpu == HOST else CudaGenerator(gpu)


def install() -> None:
    torch.Generator = _AnyGenerator("Generator", (_CpuGenerator,), {"__module__": "torch"})  # type: ignore

    @around(torch.random, "set_rng_state")
    def set_rng_state(original: Any, new_state: Tensor) -> None:
        _require_host_state(new_state)
        original(new_state)

    torch.set_rng_state = set_rng_state
