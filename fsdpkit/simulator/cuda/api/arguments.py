"""The mode that sees calls as the script wrote them, and disguises the devices among their arguments."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from fsdpkit.simulator.cuda import devices
from fsdpkit.simulator.cuda.devices import HOST
from fsdpkit.simulator.process.patching import around, replace

# These build on the CPU, out of the dispatcher's sight, and take any CPU device for the plain one.
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray}
# These only parse a device. A bare number means the accelerator, which a CPU build lacks.
_PARSERS = {torch.device, torch._C._nn._parse_to}


def _named(device: Any) -> Any:
    return f"cuda:{device}" if type(device) is int else device


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in _PARSERS:
        return function(
            *map(_named, args[:1]),
            *args[1:],
            **{key: _named(value) if key == "device" else value for key, value in kwargs.items()},
        )
    if function is torch.as_tensor and len(args) == 3:
        kwargs, args = kwargs | {"device": args[2]}, args[:2]
    if (device := kwargs.get("device")) is not None:
        kwargs = kwargs | {"device": (device := devices.inward(device))}
    if function not in _FROM_DATA:
        return function(*args, **kwargs)

    if device is None and args and isinstance(args[0], torch.Tensor):
        device = devices.inward(args[0].device)
    gpu = devices.gpu_of(device) if isinstance(device, torch.device) else HOST
    if gpu == HOST and not kwargs.get("pin_memory"):
        return function(*args, **kwargs)
    later = {name: kwargs.pop(name) for name in ("requires_grad", "pin_memory") if name in kwargs}
    tensor = function(*args, **kwargs)
    tensor = tensor.pin_memory() if gpu == HOST else tensor.to(device)
    return tensor.requires_grad_() if later.get("requires_grad") else tensor


class Arguments(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func in _SPECIAL or (kwargs and "device" in kwargs):
                return call(func, args, dict(kwargs or {}))
            return func(*args, **kwargs) if kwargs else func(*args)
        except RuntimeError as error:
            if error.args and isinstance(error.args[0], str):  # C++ names devices by their disguises
                error.args = (devices.outward_text(error.args[0]), *error.args[1:])
            raise


_SPECIAL = _FROM_DATA | _PARSERS


def install() -> None:
    def with_default_device(context: DeviceContext, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """torch keeps this mode below all others, so it adds its device after ours has run."""
        if func not in _device_constructors() or (kwargs or {}).get("device") is not None:
            return func(*args, **(kwargs or {}))
        return call(func, args, (kwargs or {}) | {"device": context.device})

    replace(DeviceContext, __torch_function__=with_default_device)

    @around(torch.autograd, "_engine_run_backward")
    def run_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        """A mode is off while it handles a call, and backward's hooks and recomputation run inside one."""
        with Arguments():
            return original(*args, **kwargs)
