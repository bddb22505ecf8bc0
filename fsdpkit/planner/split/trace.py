"""Run a copy of the model on shapes alone, and note what each module keeps for backward and reads from others."""

import copy
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdpkit.plan.precision import Precision
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.autocast import DTYPES
from fsdpkit.runtime.common.nested import as_arguments, find_tensors, loose_tensors, map_tensors, wide, widen
from fsdpkit.runtime.placement.transfers import operands
from fsdpkit.runtime.transforms.fp32 import forward_in_fp32
from fsdpkit.structure.holders import find_holders
from fsdpkit.structure.paths import lineage

_CPU = torch.device("cpu")
# CUDA's autocast runs these in fp32, and the CPU's does not.
_FP32_ON_CUDA = (
    "layer_norm",
    "group_norm",
    "softmax",
    "log_softmax",
    "softplus",
    "exp",
    "log",
    "pow",
    "rsqrt",
    "interpolate",
)
# A branch on a value gets these, which skip no layer.
_GUESSES = {"__bool__": False, "item": 1, "__int__": 1, "__float__": 1.0}


@dataclass(eq=False)
class Activation:
    nbytes: int
    step: int  # that made it
    has_gradient: bool = False


@dataclass
class Step:
    """From the call of one module with weights to the call of the next."""

    path: str
    kept: set[Activation] = field(default_factory=set)
    read: set[Activation] = field(default_factory=set)
    scratch: int = 0  # what its forward or its backward needs for a moment


def trace_forward(
    model: nn.Module, example: Any, precision: Precision, fp32_modules: tuple[str, ...], checkpointed: tuple[str, ...]
) -> list[Step]:
    """Raises whatever the model does, if it cannot run without values."""
    with torch.inference_mode(False), torch.enable_grad(), torch_private.shapes_without_values():
        hollows = {id(tensor): _hollow(tensor) for tensor in (*model.parameters(), *model.buffers())}
        for module in model.modules():
            hollows |= {id(tensor): _hollow(tensor) for tensor in loose_tensors(module) if id(tensor) not in hollows}
        weights = list(hollows.values())
        twin = copy.deepcopy(model, hollows).train()
        recorder = _Recorder(weights)
        for path in fp32_modules:
            kept = twin.get_submodule(path)
            kept.forward = partial(forward_in_fp32, _CPU, kept.forward)
        for path in {ancestor for holder in find_holders(twin) for ancestor in lineage(holder)}:
            twin.get_submodule(path).register_forward_pre_hook(partial(recorder.begin_step, path))
        for path in checkpointed:
            block = twin.get_submodule(path)
            block.forward = partial(recorder.run_checkpointed, block.forward)
        args, kwargs = map_tensors(_hollow, as_arguments(example))
        autocast = torch.autocast("cpu", DTYPES[precision], enabled=precision != "fp32")
        with autocast, recorder, torch.autograd.graph.saved_tensors_hooks(recorder.keep, lambda tensor: tensor):
            output = twin(*args, **kwargs)
        recorder.finish(list(find_tensors(output, objects_deep=0)))
    return recorder.steps


def _hollow(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    dtype = wide(tensor.dtype) if tensor.requires_grad else tensor.dtype
    return nn.Parameter(torch.empty(tensor.shape, dtype=dtype, device=_CPU), tensor.requires_grad)


class _Recorder(TorchFunctionMode):
    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.steps = [Step("")]
        self._recomputed: set[Activation] | None = None
        self._activations: WeakKeyDictionary[torch.UntypedStorage, Activation] = WeakKeyDictionary()
        self._passing: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()  # alive, and not kept
        self._weights = {weight.untyped_storage() for weight in weights}

    def begin_step(self, path: str, _module: nn.Module, _args: object) -> None:
        self.steps.append(Step(path))

    def keep(self, tensor: Tensor) -> Tensor:
        (self.steps[-1].kept if self._recomputed is None else self._recomputed).update(self._find([tensor]))
        self._passing.pop(tensor.untyped_storage(), None)
        return tensor.detach()

    def run_checkpointed(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        for tensor in find_tensors((args, kwargs), objects_deep=0):
            self.keep(tensor)
        recomputed: set[Activation] = set()
        self._recomputed = recomputed
        output = forward(*args, **kwargs)
        self._recomputed = None
        self.steps[-1].scratch += sum(activation.nbytes for activation in recomputed)
        return output

    def finish(self, outputs: list[Tensor]) -> None:
        last = self.steps[-1]
        last.kept.update(self._find(outputs))
        if outputs and all(tensor.ndim for tensor in outputs):  # the script computes the loss, in fp32
            size = 4 * max(tensor.numel() for tensor in outputs)
            last.kept.add(Activation(size, len(self.steps) - 1))
            last.scratch = max(last.scratch, 2 * size)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, step = getattr(function, "__name__", ""), kwargs or {}, self.steps[-1]
        if name in _GUESSES:
            with suppress(RuntimeError):
                return function(*args, **kwargs)
            return _GUESSES[name]
        result = _as_on_cuda(name, function, args, kwargs)
        if made := operands([result], {}):
            inputs = operands(args, kwargs)
            step.read.update(self._find(inputs))
            self._find(made)
            step.scratch = max(step.scratch, sum(self._passing.values()))
            if any(tensor.requires_grad for tensor in made):
                # Backward through a write to a view, as by ReLU(inplace=True) after InstanceNorm, makes two copies.
                written_views = [t for t in made if inputs and t is inputs[0] and torch_private.view_base(t) is not t]
                step.scratch = max(step.scratch, _gradient_bytes([*made, *inputs, *written_views * 2]))
        return result

    def _find(self, tensors: list[Tensor]) -> list[Activation]:
        dense = (tensor for tensor in tensors if tensor.layout is torch.strided)
        storages = {t.untyped_storage(): t.requires_grad for t in dense if t.untyped_storage() not in self._weights}
        for storage, has_gradient in storages.items():
            if storage not in self._activations:
                self._activations[storage] = Activation(storage.nbytes(), len(self.steps) - 1)
                self._passing[storage] = storage.nbytes()
            self._activations[storage].has_gradient |= has_gradient
        return [self._activations[storage] for storage in storages]


def _gradient_bytes(tensors: list[Tensor]) -> int:
    return sum(t.numel() * t.element_size() for t in tensors if t.requires_grad and not t.is_leaf)


def _as_on_cuda(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Where the CPU would keep other things for backward than a GPU does, or the script names a GPU."""
    if name == "cuda":
        return args[0]
    if name.endswith("grouped_mm"):  # of a mixture of experts; without values, torch takes only bf16
        return function(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
    if name == "to":
        args = [_CPU if isinstance(value, str | torch.device) else value for value in args]
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": _CPU}
    if "pool" in name or name == "pad":  # which only the CPU's autocast widens
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)
    if name in _FP32_ON_CUDA and args and torch.is_autocast_enabled("cpu"):
        args = (map_tensors(widen, args[0]), *args[1:])
    elif name == "dropout" and kwargs.get("training") and 0 < kwargs["p"] < 1:
        return torch.native_dropout(args[0], kwargs["p"], True)[0]
    elif name == "scaled_dot_product_attention":
        args, kwargs = (args, kwargs | {"dropout_p": 0.0}) if len(args) < 5 else ((*args[:4], 0.0, *args[5:]), kwargs)
    elif name == "multi_head_attention_forward":
        kwargs = kwargs | {"training": False}
    return function(*args, **kwargs)
