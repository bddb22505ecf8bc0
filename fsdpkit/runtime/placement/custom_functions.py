"""Let a custom `autograd.Function` take tensors from several GPUs.

A pass brings the operands together in its forward. Its backward runs after the pass, with the tensors that it saved
as they were given, and must return each gradient on the GPU of its input. Nothing announces that such a function has
begun, so when its forward is seen to mix GPUs, its context is looked for in the call stack.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import Function, FunctionCtx
from torch.utils.checkpoint import CheckpointFunction

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private

_APPLY = inspect.unwrap(vars(Function)["apply"].__func__).__code__


def bring_together_in_backward(new_mode: Callable[[], AbstractContextManager[Any]]) -> None:
    """Call from inside the function's forward."""
    forward: FrameType | None = inspect.currentframe()
    while forward is not None and forward.f_back is not None and forward.f_back.f_code is not _APPLY:
        forward = forward.f_back
    if forward is None or forward.f_back is None:
        return
    kind, inputs = forward.f_back.f_locals["cls"], forward.f_back.f_locals["args"]
    devices = [value.device if isinstance(value, torch.Tensor) else None for value in inputs]
    if issubclass(kind, CheckpointFunction) or not any(getattr(value, "requires_grad", False) for value in inputs):
        return  # a checkpoint's backward runs modules, which open a pass of their own
    values = [part for value in forward.f_locals.values() for part in (value if type(value) is tuple else [value])]
    context = next((value for value in values if isinstance(value, FunctionCtx)), None)
    if context is None:
        raise FsdpkitError(
            f"{kind.__name__} is given tensors from several GPUs, which its backward could not use. Give the modules "
            "whose weights it takes one GPU with placement=, or use parallelism='shard'."
        )

    def backward(stock: Callable[[], Any]) -> Any:
        with new_mode():
            gradients = stock()
        each = zip(gradients if isinstance(gradients, tuple) else [gradients], devices, strict=False)
        return tuple(
            gradient if gradient is None or device is None else gradient.to(device) for gradient, device in each
        )

    torch_private.around_backward_of(context, backward)
