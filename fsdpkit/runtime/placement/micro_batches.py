"""Cut a batch into parts, so that one stage can work on a part while the next works on the one before."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.common.nested import PLAIN_VALUES, find_tensors, map_tensors

if TYPE_CHECKING:
    from fsdpkit.runtime.placement.model import Pass

_CLASS_LOSSES = ("cross_entropy", "nll_loss")
_ELEMENT_LOSSES = (
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "huber_loss",
    "mean",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
# Of the largest value, between the outputs of the whole batch and of its parts. Wide enough for 16 bits and TF32.
_TOLERANCE = 0.05

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

_Terms = Tensor | int | None  # how many terms a mean is over, or None for a sum


class MicroBatches:
    def __init__(self, count: int, devices: Sequence[torch.device]) -> None:
        self._count = count
        self._gpus = [device for device in devices if device.type == "cuda"]
        self._checked: set[nn.Module] = set()

    def applies_to(self, module: nn.Module) -> bool:
        if self._count == 1 or not module.training or not torch.is_grad_enabled():
            return False
        # A BatchNorm would take its statistics from one part, and so change the gradients.
        return not any(isinstance(part, BATCH_NORMS) and _uses_batch(part) for part in module.modules())

    def run(self, current: "Pass", module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        first = next((tensor for tensor in find_tensors((args, kwargs), objects_deep=0) if tensor.ndim), None)
        rows = 0 if first is None else len(first)
        losses = _Losses(kwargs.get("num_items_in_batch"))
        current.observer = losses.observe
        try:
            if rows < 2:
                return forward(*args, **kwargs)
            if module not in self._checked:
                self._compare_with_whole_batch(module, losses, rows, forward, args, kwargs)
                self._checked.add(module)
            return self._in_parts(losses, rows, forward, args, kwargs)
        finally:
            current.observer = None

    def _in_parts(self, losses: "_Losses", rows: int, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        count, outputs = min(self._count, rows), []
        for index in range(count):
            start, stop = rows * index // count, rows * (index + 1) // count

            def cut(tensor: Tensor, start: int = start, stop: int = stop) -> Tensor:
                # A copy, since a write to one part would count as a write to those that backward needs.
                return tensor[start:stop].clone() if tensor.ndim and len(tensor) == rows else tensor

            outputs.append(forward(*map_tensors(cut, args), **map_tensors(cut, kwargs)))
        return _join(outputs, losses)

    def _compare_with_whole_batch(
        self, module: nn.Module, losses: "_Losses", rows: int, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        """Once, without dropout. It shows a model whose samples meet, or whose first dimension is not the batch."""

        def whole_batch() -> Any:
            return forward(*map_tensors(Tensor.clone, args), **map_tensors(Tensor.clone, kwargs))

        with torch.no_grad(), _evaluating(module), torch.random.fork_rng(self._gpus):
            whole = whole_batch()
            is_equal = _are_close(whole, self._in_parts(losses, rows, forward, args, kwargs))
            is_random = not is_equal and not _are_close(whole, whole_batch())
        torch.clear_autocast_cache()  # its 16-bit weights have no gradient
        if not is_equal and not is_random:
            _refuse(f"{type(module).__name__} gives other results for parts of a batch than for the whole")


class _Losses:
    """Learns what each scalar is a mean or a sum of, from the function that made it."""

    def __init__(self, divisor: object) -> None:
        self._divisor = divisor  # Transformers divides a sum by the whole batch's count
        self._terms: dict[Tensor, _Terms] = {}

    def observe(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if not isinstance(result, Tensor) or result.ndim or not args or not isinstance(args[0], Tensor):
            return
        name = getattr(function, "__name__", "")
        if name == "sum" or kwargs.get("reduction") == "sum":
            self._terms[result] = None
        elif name in _CLASS_LOSSES and kwargs.get("reduction") == "mean":
            self._terms[result] = _labelled(args[1], kwargs)
        elif name in _ELEMENT_LOSSES and kwargs.get("reduction", "mean") == "mean":
            self._terms[result] = args[0].numel()
        elif args[0] in self._terms and (name in ("to", "float") or self._is_scaling(name, args[1:])):
            self._terms[result] = self._terms[args[0]]

    def _is_scaling(self, name: str, others: Sequence[object]) -> bool:
        by_constant = self._divisor is not None or all(isinstance(other, int | float) for other in others)
        return name in ("div", "mul", "__truediv__", "__mul__", "__rmul__") and by_constant

    def join(self, scalars: Sequence[Tensor]) -> Tensor:
        if not all(scalar in self._terms for scalar in scalars):
            _refuse("the model returns a scalar that is no plain mean or sum. Compute it outside forward")
        terms, values = [self._terms[scalar] for scalar in scalars], torch.stack(list(scalars))
        if terms[0] is None:
            return values.sum()
        counts = torch.stack([torch.as_tensor(count).to(values.device, torch.float32) for count in terms])
        # A part with no labels has a mean of NaN.
        return (values.where(counts > 0, 0) * counts / counts.sum()).sum().to(values.dtype)


def _uses_batch(norm: nn.Module) -> bool:
    return norm.training or norm.running_mean is None


def _labelled(target: Tensor, options: dict[str, Any]) -> Tensor | int:
    if target.is_floating_point():
        return len(target)
    counted = target != options["ignore_index"]
    return counted.sum() if options["weight"] is None else (options["weight"][target * counted] * counted).sum()


def _join(parts: Sequence[Any], losses: _Losses) -> Any:
    first = parts[0]
    if isinstance(first, Tensor):
        if all(part is first for part in parts):  # such as a weight
            return first
        return torch.cat(list(parts)) if first.ndim else losses.join(parts)
    if isinstance(first, tuple | list):
        members = [_join(column, losses) for column in zip(*parts, strict=True)]
        return type(first)(*members) if hasattr(first, "_fields") else type(first)(members)
    if isinstance(first, dict):
        joined = copy.copy(first)
        for key in first:
            joined[key] = _join([part[key] for part in parts], losses)
        return joined
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        names = [field.name for field in dataclasses.fields(first)]
        return dataclasses.replace(first, **{n: _join([getattr(part, n) for part in parts], losses) for n in names})
    if hasattr(first, "get_seq_length"):  # a key-value cache, which training does not read
        return None
    if not isinstance(first, PLAIN_VALUES) or any(part != first for part in parts):
        _refuse(f"the {type(first).__name__} that the model returns for each part cannot be joined")
    return first


def _are_close(whole: Any, joined: Any) -> bool:
    for ours, theirs in zip(find_tensors(whole, 0), find_tensors(joined, 0), strict=True):
        if ours.shape != theirs.shape:
            return False
        if ours.is_floating_point() and ours.numel():
            ours, theirs = ours.nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0)
            if (ours - theirs).abs().max() > _TOLERANCE * ours.abs().max():
                return False
    return True


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _refuse(cause: str) -> NoReturn:
    raise FsdpkitError(f"micro_batches= would change the gradients: {cause}. Or leave micro_batches unset.")
