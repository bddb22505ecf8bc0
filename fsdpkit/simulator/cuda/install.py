"""Give the torch that has just been imported its virtual GPUs."""

import atexit
import threading
import warnings
from typing import Any

import torch

from fsdpkit.simulator.cuda import checkpoints, pretrained
from fsdpkit.simulator.cuda.api import arguments, driver, generators, streams, tensor_api
from fsdpkit.simulator.cuda.distributed import data_parallel, groups
from fsdpkit.simulator.cuda.memory import steps
from fsdpkit.simulator.cuda.ops import autocast, paths, shapes
from fsdpkit.simulator.cuda.ops.dispatch import Dispatch
from fsdpkit.simulator.process.ending import PROCESS
from fsdpkit.simulator.process.failures import Unmodelled
from fsdpkit.simulator.process.link import SIMULATION, note
from fsdpkit.simulator.process.patching import around

_kernels = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def _enter_thread() -> None:
    """Modes and dispatch keys belong to a thread."""
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor then moves its result through the dispatcher
    torch._C._dispatch_tls_set_dispatch_key_included(autocast.KEY, True)  # a real CUDA tensor carries this key
    torch._C._push_on_torch_function_stack(arguments.Arguments())
    torch._C._push_on_torch_dispatch_stack(Dispatch())


def _leave_thread() -> None:
    """C++ must not be left to free Python objects once the thread has lost the interpreter."""
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)


def _run_thread(original: Any, thread: threading.Thread) -> None:
    _enter_thread()
    try:
        original(thread)
    finally:
        _leave_thread()


def _compile(original: Any, *args: Any, **kwargs: Any) -> Any:
    note("torch.compile was skipped: compiled code may need less memory")
    torch.compiler.set_stance("force_eager")
    return original(*args, **{name: kwargs[name] for name in ("model", "disable") if name in kwargs}, backend="eager")


def _make_fake(original: Any, converter: Any, mode: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.is_cuda:
        raise Unmodelled("A tensor on a virtual GPU cannot be traced. Export the model from the CPU.")
    return original(converter, mode, tensor, *args, **kwargs)


def install() -> None:
    for part in (driver, streams, generators, tensor_api, arguments, data_parallel, groups, checkpoints, steps):
        part.install()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing kernels
        autocast.install(_kernels)
        paths.install(_kernels)
    if SIMULATION.shapes_only:
        pretrained.install()
        PROCESS.recent_guess = shapes.recent_guess
    around(torch, "compile")(_compile)
    around(torch._subclasses.fake_tensor.FakeTensorConverter, "from_real_tensor")(_make_fake)
    around(threading.Thread, "_bootstrap_inner")(_run_thread)
    _enter_thread()
    atexit.register(_leave_thread)
    if SIMULATION.observer:
        __import__(SIMULATION.observer, fromlist=["observe"]).observe()
