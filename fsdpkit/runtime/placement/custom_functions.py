"""Let a custom `autograd.Function` take tensors from several GPUs.

A pass brings the operands together in its forward. Its backward runs after the pass, with the tensors that it saved
as they were given, and must return each gradient on the GPU of its input. Nothing announces that such a function has
begun, so when its forward is seen to mix GPUs, its context is looked for in the call stack.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private


def bring_together_in_backward(
    operands: Sequence[torch.Tensor], new_mode: Callable[[], AbstractContextManager[Any]]
) -> None:
    """Call from inside the function's forward, for an operation whose `operands` were on several GPUs."""
    context, *inputs = _arguments_of_forward() or [None]
    if context is None and any(each.requires_grad for each in operands) and not torch_private.in_functorch():
        raise FsdpkitError(
            "An autograd.Function with a setup_context is given tensors from several GPUs, which its backward could "
            "not use. Give the modules whose weights it takes one GPU with placement=, or use parallelism='shard'."
        )
    # A checkpoint's backward runs modules, which open a pass of their own.
    if context is None or "apply" in vars(context) or "Checkpoint" in type(context).__name__:
        return
    devices = [value.device if isinstance(value, torch.Tensor) else None for value in inputs]

    def backward(stock: Callable[[], Any]) -> Any:
        with new_mode():
            gradients = stock()
        each = zip(gradients if isinstance(gradients, tuple) else [gradients], devices, strict=False)
        return tuple(
            gradient if gradient is None or device is None else gradient.to(device) for gradient, device in each
        )

    torch_private.around_backward_of(context, backward)


def _arguments_of_forward() -> list[Any]:
    """Those of the innermost `forward` that was given a context."""
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        if frame.f_code.co_name == "forward":
            names, rest, _, values = inspect.getargvalues(frame)
            arguments = [*map(values.get, names), *(values[rest] if rest else ())]
            if arguments and isinstance(arguments[0], FunctionCtx):
                return arguments
    return []
