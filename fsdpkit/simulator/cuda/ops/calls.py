"""One call of a torch operator, as the rules and the kernels see it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsdpkit.simulator.cuda.devices import HOST, face
from fsdpkit.simulator.cuda.memory.storages import Record, Values, record_of
from fsdpkit.simulator.outcome import Cause, Clue, Site
from fsdpkit.simulator.process.sites import user_site


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], (int, float)):
            found += tensors_in(value)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, part) for part in value])
    if type(value) is dict:
        return {name: map_tensors(function, part) for name, part in value.items()}
    return value


def bind(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument by its name in the operator's schema."""
    return {
        argument.name: args[position] if position < len(args) else kwargs.get(argument.name, argument.default_value)
        for position, argument in enumerate(operator._schema.arguments)
    }


@dataclass(slots=True)
class Call:
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[Tensor]
    records: list[Record]
    gpu: int = HOST  # where it runs

    @property
    def name(self) -> str:
        return self.operator._opname

    def named(self) -> dict[str, Any]:
        return bind(self.operator, self.args, self.kwargs)

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, value in self.named().items():
            if isinstance(value, Tensor):
                yield name, value
            elif isinstance(value, (list, tuple)):
                yield from ((f"{name}[{i}]", part) for i, part in enumerate(value) if isinstance(part, Tensor))

    def record_for(self, dtype: torch.dtype, gpu: int, values: Values) -> Record:
        """A result inherits the line that chose its device, and its dtype, from an operand that shares them."""
        placed: Site | None = None
        typed: Site | None = None
        for tensor, record in zip(self.tensors, self.records, strict=True):
            if placed is None and record.gpu == gpu:
                placed = record.placed
            if typed is None and tensor.dtype == dtype:
                typed = record.typed
            if placed and typed:
                return Record(gpu, values, placed, typed)
        here = user_site()
        return Record(gpu, values, placed or here, typed or here)

    def clues(self, cause: Cause, offenders: Iterable[Tensor]) -> list[Clue]:
        names = {id(tensor): name for name, tensor in self.named_tensors()}
        return [clue_about(names.get(id(tensor), "an operand"), tensor, cause) for tensor in offenders]


def clue_about(name: str, tensor: Tensor, cause: Cause) -> Clue:
    record = record_of(tensor)
    dtype = str(tensor.dtype).removeprefix("torch.")
    subject = f"`{name}` ({dtype}{list(tensor.shape)} on {face(record.gpu)})"
    if cause is Cause.DTYPE:
        return Clue(f"{subject} became {dtype}" if record.typed else subject, record.typed)
    verb = "was left on the CPU" if record.gpu == HOST else f"was put on {face(record.gpu)}"
    return Clue(f"{subject} {verb}" if record.placed else subject, record.placed)
