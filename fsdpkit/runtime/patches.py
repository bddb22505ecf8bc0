"""Every effect that a recipe has on the whole process, each with its reason. docs/architecture.md lists them too.

All else is done to the user's own model, weights and optimizers. Each function here acts once, however often it is
called, and none changes what a DTensor does.
"""

import atexit
import multiprocessing.util
import sys
import warnings
from collections.abc import Callable
from functools import cache, wraps
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fsdpkit.runtime import torch_private

ExceptHook = Callable[[type[BaseException], BaseException, TracebackType | None], Any]


@cache
def around_optimizer_steps(before: Callable[..., Any], after: Callable[..., None]) -> None:
    """A script need not show us its optimizers, and torch has no other way to learn of one."""
    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


@cache
def allow_in_foreach(kind: type) -> None:
    """Optimizers and clipping take their slow path for any type of tensor that is not on torch's list."""
    for types in torch_private.foreach_types():
        types.append(kind)


@cache
def convert_assigned_data(kinds: tuple[type, ...], to_plain: Callable[[Any], torch.Tensor]) -> None:
    """`plain_parameter.data = sharded` asks the sharded tensor nothing, and leaves a tensor that crashes Python."""
    stock = nn.Parameter.__setattr__

    def set_attribute(parameter: nn.Parameter, name: str, value: Any) -> None:
        is_converted = name == "data" and isinstance(value, kinds) and not isinstance(parameter, kinds)
        stock(parameter, name, to_plain(value) if is_converted else value)

    nn.Parameter.__setattr__ = set_attribute  # type: ignore[method-assign,assignment]


def around_uncaught_errors(make_hook: Callable[[ExceptHook], ExceptHook]) -> None:
    """To tell the other machines why this rank ended. All that they would see is a closed connection."""
    sys.excepthook = make_hook(sys.excepthook)


def at_exit(leave_group: Callable[[], None]) -> None:
    """Gloo aborts a process that ends with its group still open. Registered anew, so that it runs before others."""
    atexit.unregister(leave_group)
    atexit.register(leave_group)


@cache
def before_groups_shut_down(wait_for_save: Callable[[], None]) -> None:
    """`destroy_process_group()` calls this method first. A group takes no attribute, so it is set on the class."""
    shutdown = dist.ProcessGroup.shutdown

    @wraps(shutdown)
    def wait_then_shut_down(self: dist.ProcessGroup) -> None:
        wait_for_save()
        shutdown(self)

    dist.ProcessGroup.shutdown = wait_then_shut_down  # type: ignore[method-assign]


def last_of_all(check_save: Callable[[], None]) -> None:
    """Through multiprocessing, whose children, such as the ranks of `torch.multiprocessing.spawn`, skip `atexit`."""
    multiprocessing.util.Finalize(None, check_save, exitpriority=-1000)


def ignore_checkpoint_warning(message: str) -> None:
    """For one that torch raises on a thread of its own, which `warnings.catch_warnings` cannot cover."""
    warnings.filterwarnings("ignore", message, module=r"torch\.distributed\.checkpoint")
