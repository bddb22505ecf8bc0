"""Wrap the methods through which a model computes or is moved. Instances change; classes never do."""

import inspect
import warnings
from collections.abc import Callable
from functools import cache, update_wrapper, wraps
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.checkpoint.state_dicts import full_state_dict
from fsdpkit.runtime.common.autocast import refuse_other_dtype
from fsdpkit.runtime.common.nested import find_tensors, loose_tensors, map_tensors, widen
from fsdpkit.runtime.fsdp.model import ShardedModel
from fsdpkit.runtime.fsdp.parameter_table import Lookup

_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "torchmetrics")
_LIGHTNING_STEPS = {"training_step", "validation_step", "test_step", "predict_step"}
# These take tensors in order to store them, not to compute.
_STORING = ("load", "save", "init", "set_", "register_")


class _Entry:
    """A method that opens a pass if none is open."""

    def __init__(self, sharded: ShardedModel, module: nn.Module, name: str) -> None:
        method: Callable[..., Any] = getattr(module, name)
        update_wrapper(self, method)  # Transformers and Lightning read signatures
        self._method = method
        self._sharded, self._module, self._is_forward = sharded, module, name == "forward"
        self._is_torchs = type(module).__module__.startswith("torch.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._sharded.schedule.computing:
            return self._compute(args, kwargs)
        # A method that is given no tensor, like configure_optimizers(), must see the sharded weights.
        if self._is_forward or next(find_tensors((args, kwargs)), None) is not None:
            if "no_sync" in vars(self._module):  # the whole model. Ranks may well call different parts of a unit
                self._sharded.meet_before_evaluating(self)
            return self._sharded.run(self, self, args, kwargs)
        return self._method(*args, **kwargs)

    def _compute(self, args: Any, kwargs: Any) -> Any:
        return self._sharded.schedule.call(self._method, args, kwargs, None if self._is_torchs else self._results)

    def _results(self, output: Any) -> Any:
        """The output, and what the module kept on itself, such as a router's auxiliary loss."""
        return [output, *(tensor for tensor in loose_tensors(self._module) if tensor.grad_fn is not None)]


class _EmbeddingEntry(_Entry):
    """A lookup gives fp32 under autocast, whatever the table was gathered in, and its backward needs no table."""

    def _compute(self, args: Any, kwargs: Any) -> Any:
        is_plain = getattr(self._method, "__func__", None) is nn.Embedding.forward
        results = (lambda _: None) if is_plain else self._results
        return map_tensors(widen, self._sharded.schedule.call(self._method, args, kwargs, results))


def wrap_entry_points(module: nn.Module, sharded: ShardedModel, lookup: Lookup) -> None:
    entry = _EmbeddingEntry if isinstance(module, nn.Embedding) else _Entry
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        module.forward = entry(sharded, module, "forward")
    for name in own_methods(type(module)):  # type: ignore[arg-type]
        if name not in vars(module):
            vars(module)[name] = _Entry(sharded, module, name)
    if hasattr(type(module), "save_pretrained"):
        _save_pretrained_whole(module)
    _hold_weights_still(module, sharded.device, lookup)


def pass_for_methods(module: nn.Module) -> None:
    """Make the wrapped methods of `module` bound methods again, for code that checks."""

    def bound(entry: Callable[..., Any], function: Any) -> MethodType:
        return MethodType(wraps(function)(lambda _self, *args, **kwargs: entry(*args, **kwargs)), module)

    for name in own_methods(type(module)):  # type: ignore[arg-type]
        if hasattr(entry := vars(module).get(name), "__wrapped__") and not inspect.ismethod(entry):
            vars(module)[name] = bound(vars(module)[name], getattr(type(module), name))


@cache
def own_methods(cls: type) -> list[str]:
    """The public methods that the model's authors added, such as `generate` or `training_step`."""
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] in _FRAMEWORKS]
    inherited = {name for base in bases for name in vars(base)} - _LIGHTNING_STEPS
    return [
        name
        for name in dir(cls)
        if not name.startswith(("_", *_STORING))
        and name not in inherited
        and inspect.isfunction(inspect.getattr_static(cls, name))
    ]


def _save_pretrained_whole(module: nn.Module) -> None:
    """Hugging Face's libraries save what `state_dict()` gives, unless they are handed a state dict."""
    save_pretrained: Any = module.save_pretrained

    @wraps(save_pretrained)
    def save_whole(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("state_dict") is not None:
            return save_pretrained(*args, **kwargs)
        state = full_state_dict(module)
        with patch.object(module, "state_dict", lambda: state):
            return save_pretrained(*args, **kwargs)

    vars(module)["save_pretrained"] = save_whole


def _hold_weights_still(module: nn.Module, device: torch.device, lookup: Lookup) -> None:
    """Let `.to(device)` and `.cpu()` pass over a sharded model, whose layout they would undo."""
    convert = getattr(module, torch_private.CONVERSION_METHOD)

    def convert_the_rest(function: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        result = function(torch.empty(0, dtype=torch.float32, device=device))
        refuse_other_dtype(result)
        if result.device != device:
            warnings.warn(f"A sharded model stays on {device}; it was not moved to {result.device}.", stacklevel=3)
            return module
        with lookup.hidden():
            return convert(function, *args, **kwargs)

    setattr(module, torch_private.CONVERSION_METHOD, convert_the_rest)
    # Scripts for FSDP2 call this after sharding. Here it could only wipe the buffers, which have their values.
    vars(module)["to_empty"] = lambda **_: module
