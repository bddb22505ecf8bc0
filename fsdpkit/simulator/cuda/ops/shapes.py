"""Shapes only: work out what an operator returns, and compute it only where that is cheap.

Large results are hollow. Small ones get made-up values, so that the script's checks and logs go on working.
"""

import contextlib
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fsdpkit.simulator.cuda.devices import HOST, META
from fsdpkit.simulator.cuda.memory import storages
from fsdpkit.simulator.cuda.memory.storages import Record, Values
from fsdpkit.simulator.cuda.ops.calls import Call, map_tensors
from fsdpkit.simulator.outcome import Clue
from fsdpkit.simulator.process.failures import Guess
from fsdpkit.simulator.process.link import note
from fsdpkit.simulator.process.sites import user_site

SMALL = 2**14  # elements
_SMALL_FOR_INTEGERS = 2**24  # token ids and masks steer control flow, so they stay real for longer
_MOST_TO_MAKE_UP = 2**24
MOST_REAL_BYTES = 2**27  # for a storage, which has no dtype to go by
# How many operators after a guess an error is still put down to it.
_GUESS_REACH = 40
# Their indices route tokens or pick boxes, so they must be as varied as real ones.
CHOOSERS = frozenset({"topk", "sort", "argmax", "argmin", "max", "min", "multinomial", "searchsorted", "bucketize"})
# Scripts use these to assert that all is well.
_GUESSED_TRUE = frozenset({"all", "equal", "allclose", "_is_all_true"})

_made_up = torch.Generator().manual_seed(0)
_results: dict[Any, Any] = {}
_MOST_RESULTS = 2**16


@dataclass(frozen=True, slots=True)
class Shape:
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int
    numel: int

    @staticmethod
    def of(tensor: Tensor) -> "Shape":
        size, strides = tuple(tensor.shape), tensor.stride()
        reach = 1 + sum((length - 1) * stride for length, stride in zip(size, strides, strict=True))
        return Shape(size, strides, tensor.dtype, reach * tensor.element_size() if all(size) else 0, math.prod(size))

    @property
    def is_large(self) -> bool:
        return self.numel > (SMALL if self.dtype.is_floating_point or self.dtype.is_complex else _SMALL_FOR_INTEGERS)


@dataclass
class _Guesses:
    operators: int = 0
    last: tuple[int, Guess] | None = None


guesses = _Guesses()


def note_guess(what: str, is_count: bool = True) -> None:
    text = f"--shapes-only had to guess {what}"
    note(text)
    guesses.last = guesses.operators, Guess(Clue(text, user_site()), is_count)


def recent_guess() -> Guess | None:
    return guesses.last[1] if guesses.last and guesses.operators - guesses.last[0] <= _GUESS_REACH else None


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


@cache
def _noise(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.float32, device="cpu").uniform_(0.25, 0.75, generator=_made_up)


def make_up(shape: Shape, truth: bool = False) -> Tensor:
    """On the host. Floats lie in (0.25, 0.75), which suits logarithms, roots and probabilities alike."""
    count = shape.nbytes // shape.dtype.itemsize
    if not (shape.dtype.is_floating_point or shape.dtype.is_complex):
        flat = torch.full((count,), truth, dtype=shape.dtype, device="cpu")
    else:
        flat = _noise(1 << count.bit_length())[:count].to(shape.dtype, copy=True)
    return flat.as_strided(shape.size, shape.strides)


def build(shape: Shape, record: Record, truth: bool = False) -> Tensor:
    if shape.numel <= SMALL:
        record.values = Values.GUESSED
        return storages.adopt(make_up(shape, truth), record)
    record.values = Values.HOLLOW
    storage = storages.borrowed_storage(record, shape.nbytes, None)
    return storages.tensor_on(storage, record.gpu, shape.dtype, 0, shape.size, shape.strides)


def _signature(value: Any, floats_matter: bool) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple([_signature(part, floats_matter) for part in value])
    if isinstance(value, float) and not floats_matter:  # learning rates change at every step
        return float
    return type(value), None if isinstance(value, torch.Generator) else value


def _with_positions(call: Call) -> tuple[Any, ...]:
    """The meta kernel cannot count what a mask selects, but can take the positions that a real mask gives."""
    indices: list[Any] = []
    for index in call.args[1]:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            if storages.record_of(index).values is not Values.REAL:
                note_guess("how many elements a mask selects")
            hollow = storages.record_of(index).values is Values.HOLLOW
            count = index.numel() if hollow else int(storages.on_host(index).count_nonzero())
            indices += [torch.empty(count, dtype=torch.int64, device=META)] * index.dim()
        else:
            indices.append(index)
    return call.args[0], indices


def result_shapes(call: Call, meta_kernel: Any, floats_matter: bool) -> Any:
    """The result, with a Shape for each tensor. Raises what the operator would raise about shapes."""
    args = _with_positions(call) if call.name == "index" else call.args
    key = (call.operator, _signature(args, floats_matter), _signature(list(call.kwargs.items()), floats_matter))
    if (result := _results.get(key)) is None:
        kwargs = map_tensors(on_meta, call.kwargs) | {name: None for name in ["generator"] if name in call.kwargs}
        if "device" in kwargs or not call.tensors:
            kwargs["device"] = META
        if len(_results) > _MOST_RESULTS:
            _results.clear()
        result = _results[key] = map_tensors(Shape.of, meta_kernel(*map_tensors(on_meta, args), **kwargs))
    return result


def shapes_in(result: Any) -> list[Shape]:
    if isinstance(result, (list, tuple)):
        return [shape for part in result for shape in shapes_in(part)]
    return [result] if isinstance(result, Shape) else []


def would_grow(sources: list[Tensor], result: Any) -> bool:
    """What the script already has values for stays real. What is new and large does not."""
    large = [shape.numel for shape in shapes_in(result) if shape.is_large]
    return bool(large) and max(large) > sum(map(_elements_held, sources))


def _elements_held(tensor: Tensor) -> int:
    """An expanded tensor holds fewer than it shows."""
    return 0 if tensor.is_meta else min(tensor.numel(), tensor.untyped_storage().nbytes() // tensor.element_size())


def can_make_up(call: Call) -> bool:
    hollow = (t.numel() for t, r in zip(call.tensors, call.records, strict=True) if r.values is Values.HOLLOW)
    return sum(hollow) <= _MOST_TO_MAKE_UP


def stand_in(tensor: Tensor) -> Tensor:
    """Host values for any operand. A hollow mask selects everything, which bounds memory from above."""
    if storages.record_of(tensor).values is not Values.HOLLOW:
        return storages.on_host(tensor)
    return make_up(Shape.of(torch.empty_like(on_meta(tensor))), truth=tensor.dtype == torch.bool)


def selecting_everything() -> contextlib.AbstractContextManager[Any]:
    from torch.fx.experimental import _config

    return _config.patch(meta_nonzero_assume_all_nonzero=True)  # type: ignore[attr-defined]


def mark_written(tensors: list[Tensor], values: Values) -> None:
    for tensor in tensors:
        record = storages.record_of(tensor)
        if record.values < values:
            record = storages.own_record(tensor) if record.gpu == HOST else record
            record.values = values if tensor.numel() > SMALL else Values.GUESSED


def guessed_truth(call: Call) -> bool:
    return call.name in _GUESSED_TRUE


def guessed_scalar(call: Call) -> Any:
    if call.name != "_local_scalar_dense":
        return guessed_truth(call)
    return make_up(Shape((), (), call.tensors[0].dtype, call.tensors[0].element_size(), 1)).item()
