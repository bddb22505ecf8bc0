"""Bring the operands of one operation to one GPU, and copy each tensor to a GPU once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fsdpkit.plan.decisions import MIB
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.nested import map_tensors
from fsdpkit.runtime.common.operation_names import writes_to_first

# These take tensors on several devices as they are, or need the very tensors that they were given.
_SPAN_DEVICES = frozenset(
    {"to", "copy_", "type_as", "view_as", "expand_as", "reshape_as", "is_same_size", "is_set_to", "module_load"}
    | {"backward", "grad", "__set__", "_has_compatible_shallow_copy_type"}
)
_PAIRWISE = ("_fused_", "_amp_")
_UPDATE_STATISTICS = ("batch_norm", "instance_norm")
# A weight of this many elements draws the computation to itself. A gain or a bias goes to it.
_HEAVY_WEIGHT = 2**16
# So does an operand that is this many times the size of those on the running stage.
_HEAVY_RATIO = 4
# A larger copy, such as a skip that was concatenated, is not worth keeping in case it is needed again.
_WORTH_KEEPING_BYTES = 32 * MIB


def gpu_operands(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return [tensor for tensor in operands(args, kwargs) if tensor.is_cuda]


def operands(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += operands(value, {})
    return found


def spans_devices(function: Callable[..., Any]) -> bool:
    name = getattr(function, "__name__", "")
    return name in _SPAN_DEVICES or name.startswith(_PAIRWISE)


@dataclass(frozen=True)
class _Copy:
    tensor: Tensor
    writes: tuple[int, int]  # to the original and to the copy, by the time that they were equal


class TransferCache:
    """The transfers of one pass. A copy is kept while its original lives and neither is written to."""

    def __init__(self, stage: torch.device | None) -> None:
        self.stage = stage  # the GPU of the module that is running, or that ran last
        self.pinned = False  # whether one is running
        self.strays = 0  # operations that had operands on several GPUs
        self._copies = WeakIdKeyDictionary()

    def bring(self, tensor: Tensor, device: torch.device) -> Tensor:
        if not tensor.is_cuda or tensor.device == device:
            return tensor
        if tensor.is_inference():
            # Writes to it are not counted, so no copy can be trusted later. Writes to this copy are.
            with torch.inference_mode(False), torch.no_grad():
                return tensor.to(device)
        copies = self._copies.setdefault(tensor, {})
        key = (device, torch.is_grad_enabled() and tensor.requires_grad)
        if key not in copies or copies[key].writes != _writes(tensor, copies[key].tensor):
            with torch.inference_mode(False), torch.set_grad_enabled(key[1]):
                moved = tensor.to(device)
            copies[key] = _Copy(moved, _writes(tensor, moved))
        return copies[key].tensor

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = operands(args, kwargs)
        if getattr(function, "__name__", "") == "__set__" and len(tensors) == 2 and isinstance(args[0], nn.Parameter):
            return function(args[0], self.bring(args[1], args[0].device) if args[0].is_cuda else args[1])  # it stays
        if len(tensors) < 2 or len({tensor.device for tensor in tensors if tensor.is_cuda}) < 2:
            return function(*args, **kwargs)
        if getattr(function, "__name__", "").startswith("_foreach_"):
            return self._call_for_each(function, args, kwargs)
        if not spans_devices(function):
            self.strays += 1
            device = self._meeting_place(function, args, kwargs)
            args, kwargs = map_tensors(lambda tensor: self.bring(tensor, device), (args, kwargs))
        return function(*args, **kwargs)

    def _call_for_each(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Once for each GPU that the first list has tensors on."""
        first = next(value for value in args if isinstance(value, tuple | list))
        results: dict[int, Tensor] = {}
        for device in dict.fromkeys(tensor.device for tensor in first):
            places = [place for place, tensor in enumerate(first) if tensor.device == device]
            parts = [[value[place] for place in places] if isinstance(value, tuple | list) else value for value in args]
            made = function(*map_tensors(partial(self.bring, device=device), parts), **kwargs)
            results.update(zip(places, made or (), strict=False))
        return first if function.__name__.endswith("_") else [results[place] for place in range(len(first))]

    def drop_large_copies(self, but: Sequence[Tensor]) -> None:
        """When a module begins, of all but its arguments, which a residual connection is about to need."""
        for original, copies in list(self._copies.items()):
            if original.numel() * original.element_size() > _WORTH_KEEPING_BYTES:
                for key, copy in list(copies.items()):
                    if not any(copy.tensor is tensor for tensor in but):
                        del copies[key]

    def forget(self) -> None:
        self._copies.clear()

    def _meeting_place(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> torch.device:
        if written := _written(getattr(function, "__name__", ""), args, kwargs):
            return written[0].device
        if self.pinned and self.stage is not None:
            return self.stage
        tensors = gpu_operands(args, kwargs)
        for tensor in tensors:
            if tensor.numel() >= _HEAVY_WEIGHT and isinstance(torch_private.view_base(tensor), nn.Parameter):
                return tensor.device
        largest = max(tensors, key=Tensor.numel)
        on_stage = [tensor for tensor in tensors if tensor.device == self.stage]
        is_outweighed = largest.numel() >= _HEAVY_RATIO * sum(map(Tensor.numel, on_stage))
        return largest.device if is_outweighed else on_stage[0].device


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The operands that an operation changes. It has to run where they are."""
    if kwargs.get("out") is not None:
        return gpu_operands([kwargs["out"]], {})
    if writes_to_first(name):
        return gpu_operands(args[:1], {})
    if name in _UPDATE_STATISTICS:
        return gpu_operands([kwargs.get("running_mean"), *args[1:]], {})
    return []


def _writes(original: Tensor, copy: Tensor) -> tuple[int, int]:
    return torch_private.write_count(original), torch_private.write_count(copy)
