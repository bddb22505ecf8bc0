"""Find and replace the tensors inside a model's inputs and outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

PLAIN_VALUES = (type(None), bool, int, float, str, torch.dtype, torch.device)
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def find_tensors(value: Any, objects_deep: int = 4) -> Iterator[torch.Tensor]:
    """Every tensor in `value`, those in objects such as caches included. The limit stops at a whole Trainer."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for member in value.values() if isinstance(value, Mapping) else value:
            yield from find_tensors(member, objects_deep)
    elif objects_deep and not isinstance(value, PLAIN_VALUES) and not callable(value):
        yield from find_tensors(_attributes(value), objects_deep - 1)


def loose_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    """Those that it keeps without registering them, such as a cached table, in lists and dicts too."""
    return find_tensors([value for name, value in vars(module).items() if name not in _OF_ANY_MODULE], objects_deep=0)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """`value` with `function` applied inside sequences, dicts and dataclasses. Unchanged parts are shared."""
    if isinstance(value, torch.Tensor):
        return function(value)
    before: dict[Any, Any]
    if isinstance(value, tuple | list):
        before = dict(enumerate(value))
    elif isinstance(value, dict):
        before = dict(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        before = _attributes(value)
    else:
        return value
    changes: dict[Any, Any] = {
        key: new for key, old in before.items() if (new := map_tensors(function, old)) is not old
    }
    if not changes:
        return value
    if isinstance(value, tuple):
        members = (before | changes).values()
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    result = copy.copy(value)
    for key, new in changes.items():
        if isinstance(result, list | dict):
            result[key] = new
        else:
            object.__setattr__(result, key, new)
    return result


def as_arguments(example: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A recipe's `example`, as forward's positional and named arguments."""
    if hasattr(example, "keys"):  # a dict, or a tokenizer's output
        return (), dict(example)
    return tuple(example) if isinstance(example, tuple | list) else (example,), {}


def inputs_on(device: torch.device, inputs: Any) -> Any:
    """A script that has moved some inputs means the others to stay, like the lengths for an RNN."""
    if any(tensor.device.type == device.type for tensor in find_tensors(inputs)):
        return inputs
    return map_tensors(lambda tensor: tensor.to(device), inputs)


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if wide(tensor.dtype) == tensor.dtype else tensor.float()


def _attributes(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):  # which may have slots
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})
