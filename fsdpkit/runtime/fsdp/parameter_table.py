"""Make a module's weights whole while the model computes, and sharded at all other times."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.common.nested import map_tensors
from fsdpkit.runtime.fsdp.schedule import Schedule
from fsdpkit.structure.paths import join


class _CannotPickle(FsdpkitError, TypeError):
    """A TypeError too, which is what code that tries pickling expects."""


class ParameterTable(dict[str, Any]):
    """Takes the place of the dict in which a module keeps its parameters."""

    def __init__(self, parameters: dict[str, Any], path: str, lookup: "Lookup") -> None:
        super().__init__(parameters)
        self._path = path
        self._lookup = lookup

    def __getitem__(self, name: str) -> Any:
        """Serves `module.weight`."""
        return self._lookup.attribute(dict.get(self, name))

    def items(self) -> Any:
        """Serves `module.parameters()`, and so `state_dict()` and `to()`."""
        return self._lookup.listing(super().items())

    def __setitem__(self, name: str, value: Any) -> None:
        current = self.get(name)
        if value is not current and isinstance(current, DTensor):
            raise FsdpkitError(
                f"`{join(self._path, name)}` is sharded and cannot be replaced. Change the model before the recipe "
                "is applied, or copy new values in with load_state_dict() and no assign=True."
            )
        super().__setitem__(name, value)

    def __reduce__(self) -> NoReturn:
        raise _CannotPickle("A sharded model cannot be pickled. Save it with fsdpkit.save() or fsdpkit.export().")


class Lookup:
    """What the tables of one model answer with."""

    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        self.schedule = schedule
        self.device = device
        self._stand_ins: dict[int, StandIn] = {}
        self._hidden = False

    @torch.compiler.disable
    def attribute(self, parameter: Any) -> Any:
        if self.schedule.computing and self.schedule.manages(parameter):
            return self.schedule.read(parameter)
        return parameter

    def listing(self, items: Any) -> Any:
        if self._hidden:
            return [(name, p) for name, p in items if not self.schedule.manages(p)]
        if self.schedule.computing:
            return [(name, self._stand_in(p) if self.schedule.manages(p) else p) for name, p in items]
        return items

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Leave the sharded weights out of every listing."""
        before, self._hidden = self._hidden, True
        try:
            yield
        finally:
            self._hidden = before

    def _stand_in(self, parameter: nn.Parameter) -> "StandIn":
        if id(parameter) not in self._stand_ins:
            with torch.inference_mode(False):
                stand_in = self._stand_ins[id(parameter)] = StandIn(torch.empty(0), requires_grad=False)
            stand_in.master, stand_in.lookup = parameter, self
        return self._stand_ins[id(parameter)]


_MAY_WRITE = re.compile(r"data|detach|.*[^_]_|__i(add|sub|mul|truediv)__|__setitem__")
_QUESTIONS = {
    "size",
    "dim",
    "numel",
    "nelement",
    "element_size",
    "is_floating_point",
    "is_complex",
    "__len__",
}


class StandIn(nn.Parameter):
    """What `parameters()` yields while the model computes. A listing alone must gather nothing.

    Arithmetic, such as a weight penalty, gets the whole weight. Questions, gradients and writes, such as
    clipping or a moving average, go to the sharded one.
    """

    master: nn.Parameter
    lookup: Lookup

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        is_property = name in ("__get__", "__set__")
        if is_property:
            name = function.__self__.__name__
        if name == "device":  # where it computes, though it may be offloaded
            return args[0].lookup.device
        if name == "data" and len(args) == 2:
            function = vars(DTensor)["data"].__set__

        def resolve(tensor: torch.Tensor) -> torch.Tensor:
            return tensor._stands_for(name, is_property) if isinstance(tensor, StandIn) else tensor

        return function(*map_tensors(resolve, args), **map_tensors(resolve, kwargs or {}))

    def _stands_for(self, operation: str, is_property: bool) -> torch.Tensor:
        master, schedule = self.master, self.lookup.schedule
        if _MAY_WRITE.fullmatch(operation):
            schedule.expire(master)
            return master
        if operation in _QUESTIONS or (is_property and operation not in ("T", "mT")) or not schedule.computing:
            return master
        if operation.startswith("new_"):
            return torch.empty(0, dtype=master.dtype, device=self.lookup.device)
        return schedule.read(master).to(master.dtype)
