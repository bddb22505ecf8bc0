"""What each module of a sharded model does when it is called, moved, loaded or saved."""

import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.autocast import refuse_other_dtype
from fsdpkit.runtime.common.entry_points import EntryPoints, Method, Wrapper
from fsdpkit.runtime.common.nested import loose_tensors
from fsdpkit.runtime.fsdp.model import ShardedModel
from fsdpkit.runtime.fsdp.parameter_table import ParameterTable
from fsdpkit.runtime.fsdp.schedule import Caller
from fsdpkit.runtime.fsdp.state_dicts import accept_plain_state, full_state_dict
from fsdpkit.structure.weights import is_matmul_layer


class ShardedEntryPoints(EntryPoints):
    model: ShardedModel

    def __init__(self, model: ShardedModel, module: nn.Module, path: str, wrappers: Sequence[Wrapper]) -> None:
        super().__init__(model, module, path, wrappers)
        self._is_torchs = type(module).__module__.startswith("torch.")
        self._class, self._stock_forward, self._caller = type(module), type(module).forward, _caller_of(module)
        model.modules[module] = self

    def install(self) -> None:
        super().install()
        module = self.module
        torch_private.mark_as_fsdp(module)
        torch_private.refuse_ddp(module)
        table = ParameterTable(torch_private.parameter_table(module), self.model.schedule)
        torch_private.set_parameter_table(module, table)
        if table:
            module.register_load_state_dict_pre_hook(accept_plain_state)
        if hasattr(type(module), "save_pretrained"):
            _save_pretrained_whole(module)
        _hold_weights_still(module, self.model.device, table)

    def enter(self, name: str, method: Method, raw: Method, args: Any, kwargs: Any) -> Any:
        if not self.model.schedule.in_pass:
            return self._enter_from_outside(name, method, raw, args, kwargs)
        if self.opened_pass:
            self.note_inner_call()
        return self._compute(method, raw, args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _enter_from_outside(self, name: str, method: Method, raw: Method, args: Any, kwargs: Any) -> Any:
        model = self.model

        def compute(*args: Any, **kwargs: Any) -> Any:
            return self._compute(method, raw, args, kwargs)

        if model.schedule.computing:  # in backward
            return model.repeat(compute, args, kwargs) if self.opened_pass else compute(*args, **kwargs)
        if not self.computes(name, args, kwargs):
            return method(*args, **kwargs)
        self.wrap_methods()
        if not self.path:  # the whole model. Ranks may well call different parts of a unit
            model.meet_before_evaluating(name)
        output = model.run((self, name), compute, args, kwargs)
        self.opened_pass = True
        return output

    def _compute(self, method: Method, raw: Method, args: Any, kwargs: Any) -> Any:
        # A parametrisation gives the module a new class, whose code then reads the weights.
        is_stock = type(self.module) is self._class and getattr(raw, "__func__", None) is self._stock_forward
        caller = self._caller if is_stock else Caller.MODEL
        return self.model.schedule.call(method, args, kwargs, caller, None if self._is_torchs else self._kept_results)

    def _kept_results(self) -> list[torch.Tensor]:
        """What the module kept on itself, such as a router's auxiliary loss."""
        return [tensor for tensor in loose_tensors(self.module) if tensor.grad_fn is not None]


def _caller_of(module: nn.Module) -> Caller:
    forward = type(module).forward
    if isinstance(module, nn.Embedding):
        return Caller.LOOKUP if forward is nn.Embedding.forward and module.max_norm is None else Caller.MODEL
    is_recurrent = forward in (nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward)
    return Caller.LAYER if is_matmul_layer(module) or is_recurrent else Caller.MODEL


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


def _hold_weights_still(module: nn.Module, device: torch.device, table: ParameterTable) -> None:
    """Let `.to(device)` and `.cpu()` pass over a sharded model, whose layout they would undo."""
    convert = getattr(module, torch_private.CONVERSION_METHOD)

    def convert_the_rest(function: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        result = function(torch.empty(0, dtype=torch.float32, device=device))
        refuse_other_dtype(result)
        if result.device != device:
            warnings.warn(f"A sharded model stays on {device}; it was not moved to {result.device}.", stacklevel=3)
            return module
        # A function of the script's own may change values, which the weights take like any others.
        table.is_hidden = (getattr(function, "__module__", None) or "torch.").startswith("torch.")
        try:
            return convert(function, *args, **kwargs)
        finally:
            table.is_hidden = False

    setattr(module, torch_private.CONVERSION_METHOD, convert_the_rest)
    # Scripts for FSDP2 call this after sharding. Here it could only wipe the buffers, which have their values.
    vars(module)["to_empty"] = lambda **_: module
