"""Streams and events. Work is done at once, so they only say which pool an allocation comes from."""

import itertools
import threading
import time
from typing import Any

import torch

from fsdpkit.simulator.cuda import devices
from fsdpkit.simulator.process.failures import Unmodelled
from fsdpkit.simulator.process.link import note

_CUDA = 1  # c10::DeviceType::CUDA
_numbers = itertools.count(1)


class _Current(threading.local):
    def __init__(self) -> None:
        self.by_gpu: dict[int, int] = {}


current = _Current()


def _index(device: Any) -> int:
    return devices.current.gpu if device is None or device == -1 else devices.gpu_of(devices.inward(device))


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **identity: int) -> "Stream":
        identity = identity or {"stream_id": next(_numbers), "device_index": _index(device), "device_type": _CUDA}
        stream = super().__new__(cls, **identity)  # type: ignore[arg-type]
        stream.priority = priority
        return stream

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.cuda_stream = self.stream_id
        self._entered: list[Any] = []

    priority: int

    def __enter__(self) -> "Stream":
        self._entered.append(torch.cuda.stream(self))  # type: ignore[arg-type]
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def synchronize(self, *_: Any, **__: Any) -> None:
        pass

    wait_event = wait_stream = synchronize

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3


class Event:
    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self.device: torch.device | None = None
        self._recorded_at = 0.0

    def record(self, stream: Any = None) -> None:
        self.device, self._recorded_at = (stream or current_stream()).device, time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        note("A time between events is the CPU's, and says nothing about a GPU")
        return 1000 * (end_event._recorded_at - self._recorded_at)

    def query(self) -> bool:
        return True

    def wait(self, stream: Any = None) -> None:
        pass

    synchronize = wait


def current_stream(device: Any = None) -> Stream:
    gpu = _index(device)
    return Stream(stream_id=current.by_gpu.get(gpu, 0), device_index=gpu, device_type=_CUDA)


def set_stream(stream_id: int, device_index: int, device_type: int = _CUDA) -> None:
    current.by_gpu[device_index], devices.current.gpu = stream_id, device_index


def _no_graphs(*_: Any, **__: Any) -> None:
    raise Unmodelled("CUDA graphs cannot be simulated. Turn them off for the rehearsal.")


def install() -> None:
    for module in (torch.cuda, torch.cuda.streams):
        vars(module).update(Stream=Stream, Event=Event)
    torch.cuda.CUDAGraph.__new__ = _no_graphs  # type: ignore[assignment]
    vars(torch._C).update(
        _cuda_getCurrentStream=lambda gpu: (current.by_gpu.get(_index(gpu), 0), _index(gpu), _CUDA),
        _cuda_getDefaultStream=lambda gpu: (0, _index(gpu), _CUDA),
        _cuda_getCurrentRawStream=lambda gpu: current.by_gpu.get(gpu, 0),
        _cuda_setStream=set_stream,
        _accelerator_getStream=current_stream,
        _accelerator_setStream=lambda stream: set_stream(stream.stream_id, stream.device_index),
    )

    class AnyStream(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, (cls.real, cls.virtual))  # type: ignore[attr-defined]

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            device = args[0] if args else kwargs.get("device")
            on_cpu = device is not None and devices.gpu_of(devices.inward(device)) == devices.HOST
            return (cls.real if on_cpu else cls.virtual)(*args, **kwargs)  # type: ignore[attr-defined]

    # torch.Stream() and torch.Event() mean the accelerator's.
    for name, virtual in (("Stream", Stream), ("Event", Event)):
        real = getattr(torch, name)
        setattr(torch, name, AnyStream(name, (real,), {"real": real, "virtual": virtual, "__module__": "torch"}))
