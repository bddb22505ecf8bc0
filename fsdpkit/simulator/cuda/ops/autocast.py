"""CUDA's autocast, after aten/src/ATen/autocast_mode.h. Its lists are read from the installed torch's own header."""

import re
import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsdpkit.simulator.cuda.ops.calls import bind, map_tensors, tensors_in
from fsdpkit.simulator.outcome import Cause
from fsdpkit.simulator.process.failures import refusal
from fsdpkit.simulator.process.patching import around

KEY = torch._C.DispatchKey.AutocastCUDA
_CPU_KEY = torch._C.DispatchKey.AutocastCPU
_HEADER = Path(torch.__file__).with_name("include") / "ATen" / "autocast_mode.h"


class _Cache(threading.local):
    """The 16-bit copies of weights, which live until the outermost autocast ends."""

    def __init__(self) -> None:
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}


_cache = _Cache()


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64 and tensor.is_cuda


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    if tensor.dtype == dtype or not _is_eligible(tensor):
        return tensor
    is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
        return tensor.to(dtype)
    if id(tensor) not in _cache.copies or _cache.copies[id(tensor)][1].dtype != dtype:
        _cache.copies[id(tensor)] = tensor, tensor.to(dtype)
    return _cache.copies[id(tensor)][1]


def _in(dtype: torch.dtype, operator: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_tensors(partial(_cast, dtype), (args, kwargs))
    return operator(*args, **kwargs)


def _lower_precision(operator: Any, args: Any, kwargs: Any) -> Any:
    return _in(torch.get_autocast_dtype("cuda"), operator, args, kwargs)


def _fp32(operator: Any, args: Any, kwargs: Any) -> Any:
    return _in(torch.float32, operator, args, kwargs)


def _fp32_result(operator: Any, args: Any, kwargs: Any) -> Any:
    named = bind(operator, args, kwargs)
    if not _is_eligible(args[0]) or named.get("dtype") is not None:
        return operator(*args, **kwargs)
    if "dtype" not in named:  # norm, whose overloads with a dtype are others
        return operator.overloadpacket(*named.values(), dtype=torch.float32)
    return operator(*args[: list(named).index("dtype")], **(kwargs | {"dtype": torch.float32}))


def _widest(operator: Any, args: Any, kwargs: Any) -> Any:
    has_fp32 = any(tensor.dtype == torch.float32 and tensor.is_cuda for tensor in tensors_in(args))
    return (_fp32 if has_fp32 else _lower_precision)(operator, args, kwargs)


def _banned(operator: Any, args: Any, kwargs: Any) -> Any:
    if not args[0].is_cuda:
        return operator(*args, **kwargs)
    message = (
        "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast. "
        "Drop the sigmoid and use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )
    raise refusal(RuntimeError(message), Cause.DTYPE)


_POLICIES = {
    "LOWER_PRECISION_FP": _lower_precision,
    "FP32": _fp32,
    "FP32_SET_OPT_DTYPE": _fp32_result,
    "PROMOTE": _widest,
}
_NOT_IN_THE_LISTS = {"norm.Scalar": _fp32_result, "norm.ScalarOpt_dim": _fp32_result, "binary_cross_entropy": _banned}


def policies() -> dict[str, Callable[..., Any]]:
    header = _HEADER.read_text().replace("\\\n", " ")
    listed = {
        f"{name}.{overload}".removesuffix("."): policy
        for macro, policy in _POLICIES.items()
        for body in re.findall(rf"#define AT_FORALL_{macro}\(_\)(.*)", header)
        for name, overload in re.findall(r" _\((\w+)(?:, (\w+))?\)", body)
    }
    return listed | _NOT_IN_THE_LISTS


def _kernel(policy: Callable[..., Any], operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(KEY)):
        return policy(operator, args, kwargs)


def _only_on_the_cpu(original: Any, operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        if not any(tensor.is_cuda for tensor in tensors_in(args)):
            return original.call_boxed(keys, *args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_CPU_KEY)):
            return operator(*args, **kwargs)


@cache
def _keep_cpu_autocast_off_the_gpus(library: torch.library.Library) -> None:
    """To C++ a virtual GPU is a CPU. This is left until a script asks for CPU autocast, as few do."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing kernels
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(_CPU_KEY.name):
            if name.startswith("aten::"):
                operator = _operator(name.removeprefix("aten::"))
                kernel = partial(_only_on_the_cpu, torch.library.get_kernel(operator, _CPU_KEY.name), operator)
                library.impl(operator, kernel, _CPU_KEY.name, with_keyset=True)


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def install(library: torch.library.Library) -> None:
    for name, policy in policies().items():
        operator = _operator(name)
        library.impl(operator, partial(_kernel, policy, operator), KEY.name)

    @around(torch.autocast, "__enter__")
    def enter(original: Any, context: Any) -> Any:
        if context.device == "cpu" and context._enabled:
            _keep_cpu_autocast_off_the_gpus(library)
        return original(context)

    @around(torch, "clear_autocast_cache")
    def clear_autocast_cache(original: Any) -> None:
        _cache.copies.clear()
        original()
