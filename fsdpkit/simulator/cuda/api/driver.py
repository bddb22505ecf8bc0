"""torch.cuda and torch.accelerator. Their Python stays torch's own; the C++ functions below it are ours."""

import os
import uuid
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from fsdpkit.simulator.cuda import devices
from fsdpkit.simulator.cuda.api.generators import CudaGenerator
from fsdpkit.simulator.cuda.memory import accounting
from fsdpkit.simulator.outcome import Cause
from fsdpkit.simulator.process.failures import refusal
from fsdpkit.simulator.process.link import note
from fsdpkit.simulator.process.patching import around, replace

_CUDA = torch.device("cuda")
_COUNTERS = "allocation segment active inactive_split allocated_bytes reserved_bytes active_bytes inactive_split_bytes"


@dataclass(frozen=True)
class Properties:
    name: str
    major: int
    minor: int
    total_memory: int
    uuid: uuid.UUID
    # Not modelled; of the right order for code that sizes things by them.
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    max_threads_per_block: int = 1024
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 49152
    shared_memory_per_block_optin: int = 166912
    shared_memory_per_multiprocessor: int = 167936
    L2_cache_size: int = 40 * 2**20
    warp_size: int = 32
    clock_rate: int = 1410000
    memory_clock_rate: int = 1593000
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0
    gcnArchName: str = ""


def _properties(gpu: int) -> Properties:
    hardware = devices.hardware(gpu)
    return Properties(hardware.name, *hardware.capability, hardware.memory, uuid.UUID(int=devices.cluster_number(gpu)))


def _count() -> int:
    return len(devices.fixed_visible() if torch.cuda._initialized else devices.visible())


def _start() -> None:
    if not (count := len(devices.fixed_visible())):
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda.default_generators = tuple(map(CudaGenerator, range(count)))  # type: ignore[assignment]
    os.register_at_fork(after_in_child=lambda: replace(torch.cuda, _is_in_bad_fork=lambda: True))


def _exchange_device(gpu: int) -> int:
    if gpu < 0:
        return -1
    earlier, devices.current.gpu = devices.current.gpu, devices.checked(gpu)
    return earlier


def _settled(gpu: int) -> accounting.Memory:
    accounting.settle()
    return accounting.of(devices.checked(gpu))


def _statistics(gpu: int) -> dict[str, Any]:
    state = _settled(gpu)
    allocator = state.allocator
    known = defaultdict(
        lambda: (0, 0),
        dict.fromkeys(
            ("allocated_bytes", "active_bytes", "requested_bytes"), (allocator.allocated, state.max_allocated)
        ),
        reserved_bytes=(allocator.reserved, state.max_reserved),
    )

    def figures(current: int = 0, peak: int = 0) -> dict[str, int]:
        return {"current": current, "peak": peak, "allocated": 0, "freed": 0}

    return {
        **{
            name: {"all": figures(*known[name]), "small_pool": figures(), "large_pool": figures()}
            for name in (*_COUNTERS.split(), "requested_bytes")
        },
        "oversize_allocations": figures(),
        "oversize_segments": figures(),
        "num_alloc_retries": allocator.retries,
        "num_ooms": state.failures,
        "max_split_size": -1,
    }


def _reset_peaks(gpu: int) -> None:
    state = _settled(gpu)
    state.max_allocated, state.max_reserved = state.allocator.allocated, state.allocator.reserved


def _set_fraction(fraction: float, gpu: int) -> None:
    state = _settled(gpu)
    state.allocator.capacity = min(int(fraction * state.hardware.memory), state.free_bytes + state.allocator.reserved)


def _free_and_total(gpu: int) -> tuple[int, int]:
    return _settled(gpu).free_bytes, devices.hardware(gpu).memory


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _no_sensor(device: Any = None) -> int:
    note("A virtual GPU has no load, heat or power: 0 was reported")
    return 0


def _snapshot(*_: Any) -> dict[str, Any]:
    note("A snapshot of a virtual GPU's memory is empty")
    return {"segments": [], "device_traces": [[] for _ in range(_count())]}


class _Runtime:
    """torch._C._cudart."""

    cudaMemGetInfo = staticmethod(_free_and_total)
    cudaProfilerStart = cudaProfilerStop = cudaHostRegister = cudaHostUnregister = staticmethod(lambda *_: 0)
    cudaError = type("cudaError", (), {"success": 0})


# By the names that they have under both `_cuda_` and `_accelerator_`.
_SHARED = {
    "exchangeDevice": _exchange_device,
    "maybeExchangeDevice": _exchange_device,
    "emptyCache": accounting.empty_cache,
}
_BINDINGS: dict[str, Any] = {
    **{prefix + name: function for name, function in _SHARED.items() for prefix in ("_cuda_", "_accelerator_")},
    **dict.fromkeys(("_cuda_getDevice", "_accelerator_getDeviceIndex"), lambda: devices.current.gpu),
    **dict.fromkeys(("_cuda_setDevice", "_accelerator_setDeviceIndex"), _exchange_device),
    **dict.fromkeys(("_cuda_memoryStats", "_accelerator_getDeviceStats"), _statistics),
    **dict.fromkeys(("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"), _reset_peaks),
    **dict.fromkeys(("_get_accelerator", "_accelerator_getAccelerator"), lambda *_: _CUDA),
    **dict.fromkeys(
        [
            "_cuda_synchronize",
            "_cuda_ipc_collect",
            "_cuda_sleep",
            "_cuda_resetAccumulatedMemoryStats",
            "_cuda_clearCublasWorkspaces",
            "_cuda_set_sync_debug_mode",
            "_cuda_record_memory_history",
            "_cuda_record_memory_history_legacy",
            "_host_emptyCache",
            "_accelerator_synchronizeDevice",
            "_accelerator_resetAccumulatedStats",
            "_accelerator_emptyHostCache",
        ],
        _nothing,
    ),
    "_cuda_memorySnapshot": _snapshot,
    "_cuda_init": _start,
    "_cuda_getDeviceCount": _count,
    "_cuda_getArchFlags": lambda: None,
    "_cuda_getAllocatorBackend": lambda: "native",
    "_cuda_canDeviceAccessPeer": lambda gpu, peer: gpu != peer,
    "_cuda_setMemoryFraction": _set_fraction,
    "_cuda_getMemoryFraction": lambda gpu: _settled(gpu).allocator.capacity / devices.hardware(gpu).memory,
    "_accelerator_getMemoryInfo": _free_and_total,
    "_accelerator_isAllocatorInitialized": torch.cuda.is_initialized,
}


def install() -> None:
    vars(torch._C).update(_BINDINGS)
    vars(torch.cuda).update(_get_device_properties=_properties)  # a real start-up defines it
    replace(
        torch.cuda,
        _cudart=_Runtime,
        _queued_calls=[],  # they compare the GPU with what this torch was compiled for
        _device_count_nvml=lambda: -1,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
    )
    replace(torch.cuda.graphs, _cuda_isCurrentStreamCapturing=lambda: False)
    replace(torch.cuda.nvtx, _nvtx=type("Nvtx", (), {"__getattr__": lambda *_: lambda *_: 0})())
    replace(torch.cuda.nccl, is_available=lambda tensors: False, version=lambda: (2, 27, 5))
    replace(torch.backends.cuda, is_built=lambda: True)
    # Recurrent layers keep their weights apart, which costs no memory here.
    replace(torch.backends.cudnn, is_available=lambda: True, version=lambda: 91002, is_acceptable=lambda tensor: False)
    replace(torch.version, cuda=torch.version.cuda or "12.8")

    replace(torch.cuda, **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw"), _no_sensor))

    @around(torch.autograd.profiler.profile, "__init__")
    def profile_the_cpu(original: Any, *args: Any, use_device: Any = None, use_cuda: Any = None, **kwargs: Any) -> None:
        if use_device or use_cuda:
            note("The profiler sees the CPU alone")
        original(*args, **kwargs)

    @around(torch.cuda, "_lazy_init")
    def lazy_init(original: Any) -> None:
        try:
            original()
        except RuntimeError as error:
            raise refusal(error, Cause.DEVICE) from None
