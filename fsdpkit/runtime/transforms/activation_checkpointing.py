"""Run a block again in backward, as it ran the first time and with no side effect."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fsdpkit.runtime.common.nested import PLAIN_VALUES, find_tensors
from fsdpkit.runtime.common.wrapping import around

# Buffers that a forward updates, such as running statistics, are no larger than this. Masks can be.
_LARGEST_STATE = 2**16

_Buffers = list[tuple[nn.Module, str, torch.Tensor]]


def checkpoint_activations(block: nn.Module) -> None:
    block.forward = around(block.forward, _checkpointed, block)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Forward may update BatchNorm statistics or append to a cache. The second run gets copies.
    buffers = _copy_buffers(_state_of(block))
    arguments = _copy_containers((args, kwargs))
    first_run = [(args, kwargs)]

    def run(*_tensors: torch.Tensor) -> Any:
        if first_run:
            given_args, given_kwargs = first_run.pop()
            return forward(*given_args, **given_kwargs)
        copied_args, copied_kwargs = _copy_containers(arguments)
        with _swapped_in(_copy_buffers(buffers)):
            return forward(*copied_args, **copied_kwargs)

    # Passing the tensors tells torch whose random state to keep, and has it notice in-place changes.
    return checkpoint(run, *find_tensors(arguments), use_reentrant=False)


def _state_of(block: nn.Module) -> _Buffers:
    return [
        (module, name, buffer)
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() <= _LARGEST_STATE
    ]


def _copy_buffers(buffers: _Buffers) -> _Buffers:
    return [(module, name, buffer.clone()) for module, name, buffer in buffers]


@contextmanager
def _swapped_in(buffers: _Buffers) -> Iterator[None]:
    originals = [(module, name, getattr(module, name)) for module, name, _ in buffers]
    for module, name, buffer in buffers:
        setattr(module, name, buffer)
    try:
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)


def _copy_containers(value: Any) -> Any:
    """A copy of the lists, dicts and key-value caches in `value`. Tensors and all else are shared."""
    if isinstance(value, (torch.Tensor, *PLAIN_VALUES)):
        return value
    if type(value) in (tuple, list):
        return type(value)(map(_copy_containers, value))
    if type(value) is dict:
        return {key: _copy_containers(member) for key, member in value.items()}
    if "Cache" in type(value).__name__ or hasattr(value, "get_seq_length"):
        return copy.deepcopy(value, memo={id(tensor): tensor for tensor in find_tensors(value)})
    return value
