"""Keep hooks on a weight's gradient working, though no gradient flows through the sharded tensor itself."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fsdpkit.runtime import torch_private

_ON_GRADIENT = "register_hook"
_AFTER_ACCUMULATION = "register_post_accumulate_grad_hook"


class _Hooks:
    """Takes the place of one of those two methods on a sharded weight."""

    def __init__(self) -> None:
        self.by_id: OrderedDict[int, Callable[..., Any]] = OrderedDict()

    def __call__(self, hook: Callable[..., Any]) -> RemovableHandle:
        handle = RemovableHandle(self.by_id)
        self.by_id[handle.id] = hook
        return handle


def carry_over(original: nn.Parameter, master: nn.Parameter) -> None:
    for method, hooks in zip((_ON_GRADIENT, _AFTER_ACCUMULATION), torch_private.gradient_hooks(original), strict=True):
        register = vars(master)[method] = _Hooks()
        for hook in hooks:
            register(hook)


def attach(master: nn.Parameter, whole: torch.Tensor) -> None:
    """As under DDP, these hooks see one rank's whole gradient, before averaging."""
    for hook in vars(master)[_ON_GRADIENT].by_id.values():
        whole.register_hook(lambda gradient, hook=hook: None if gradient is None else hook(gradient))


def run_after_accumulation(master: nn.Parameter) -> None:
    for hook in list(vars(master)[_AFTER_ACCUMULATION].by_id.values()):
        hook(master)
