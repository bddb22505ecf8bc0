"""Run a block again in backward, as it ran the first time and with no side effect."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.decisions import Plan, SplitPlan
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.entry_points import Wrapper
from fsdpkit.runtime.common.nested import PLAIN_VALUES, find_tensors
from fsdpkit.structure.paths import join

# Buffers that a forward updates, such as running statistics, are no larger than this. Masks can be.
_LARGEST_STATE = 2**16

_Buffers = list[tuple[nn.Module, str, torch.Tensor]]
_Tables = list[tuple[dict[str, Any], dict[str, Any]]]  # a module's own dict of parameters, and a copy


@dataclass
class _Block:
    module: nn.Module
    path: str
    is_checked: bool = False  # for edits of its weights


def checkpoint_activations(model: nn.Module, plan: Plan | SplitPlan, _device: torch.device) -> dict[nn.Module, Wrapper]:
    blocks = [_Block(model.get_submodule(path), path) for path in plan.checkpointed]
    return {block.module: partial(_checkpointed, block) for block in blocks}


def _checkpointed(block: _Block, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled() or not torch_private.can_recompute():
        return forward(*args, **kwargs)
    # Forward may update BatchNorm statistics or append to a cache. The second run gets copies.
    buffers = _copy_buffers(_state_of(block.module))
    arguments, weights = _copy_containers((args, kwargs)), _weights_of(block.module)
    frozen = {weight: not weight.requires_grad for _, table in weights for weight in table.values() if _is_leaf(weight)}
    first_run = [(args, kwargs)]

    def run(*_tensors: torch.Tensor) -> Any:
        if first_run:
            given_args, given_kwargs = first_run.pop()
            return forward(*given_args, **given_kwargs)
        copied_args, copied_kwargs = _copy_containers(arguments)
        with _swapped_in(_copy_buffers(buffers)), _as_they_were(weights, frozen), _refusing_edits(block):
            return forward(*copied_args, **copied_kwargs)

    # Passing the tensors tells torch whose random state to keep, and has it notice in-place changes.
    return checkpoint(run, *find_tensors(arguments), use_reentrant=False)


@contextmanager
def _refusing_edits(block: _Block) -> Iterator[None]:
    """A second run would change a weight twice. A mask or a clamp, which changes nothing then, does no harm.

    Only the first recomputation is checked, since reading the sums stalls a GPU.
    """
    before = None if block.is_checked else _checksums(block.module)
    try:
        yield
    finally:  # torch ends a recomputation early, with an exception
        if before is not None:
            for (name, old), new in zip(before.items(), _checksums(block.module).values(), strict=True):
                if (old - new).abs() > 0:
                    raise FsdpkitError(
                        f"`{join(block.path, name)}` is changed in forward, which activation checkpointing would do "
                        "twice a step. Change it in the training loop, or set activation_checkpointing=False."
                    )
            block.is_checked = True


@torch.no_grad()
def _checksums(block: nn.Module) -> dict[str, torch.Tensor]:
    weights = {name: weight for name, weight in block.named_parameters() if weight.is_floating_point()}
    return {
        name: torch.linalg.vector_norm(weight.to_local() if isinstance(weight, DTensor) else weight)
        for name, weight in weights.items()
    }


def _weights_of(block: nn.Module) -> _Tables:
    tables = (torch_private.parameter_table(module) for module in block.modules())
    return [(table, dict(dict.items(table))) for table in tables if table]


@contextmanager
def _as_they_were(weights: _Tables, frozen: dict[torch.Tensor, bool]) -> Iterator[None]:
    """By the time of backward, `functional_call` has put the block's own weights back, and a GAN has unfrozen them."""
    flipped = [weight for weight, was_frozen in frozen.items() if weight.requires_grad == was_frozen]
    for weight in flipped:
        weight.requires_grad_(not weight.requires_grad)
    current = [(table, dict(dict.items(table))) for table, _ in weights]
    for table, earlier in weights:
        table.update(earlier)
    try:
        yield
    finally:
        for table, later in current:
            table.update(later)
        for weight in flipped:
            weight.requires_grad_(not weight.requires_grad)


def _is_leaf(weight: torch.Tensor | None) -> bool:
    return weight is not None and weight.is_leaf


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
