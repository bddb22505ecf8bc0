"""Make `module.weight` the unsharded parameter while the model computes, and the sharded one at all other times."""

from typing import Any, NoReturn

from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.fsdp.schedule import Schedule
from fsdpkit.runtime.fsdp.tensors.tensor import ShardedTensor
from fsdpkit.runtime.fsdp.unsharded import StandsForWeight


class _CannotPickle(FsdpkitError, TypeError):
    """A TypeError too, which is what code that tries pickling expects."""


class ParameterTable(dict[str, Any]):
    """Takes the place of the dict in which a module keeps its parameters.

    A listing, such as `parameters()`, gives the sharded weights in a pass too, since it must gather nothing.
    """

    is_hidden = False  # from listings, while `.to()` goes over the module

    def __init__(self, parameters: dict[str, Any], schedule: Schedule) -> None:
        super().__init__(parameters)
        self._schedule = schedule

    def __getitem__(self, name: str) -> Any:
        parameter = dict.__getitem__(self, name)
        return None if parameter is None else _attribute(self._schedule, parameter)

    def items(self) -> Any:
        items = super().items()
        return (
            [(name, each) for name, each in items if not isinstance(each, ShardedTensor)] if self.is_hidden else items
        )

    def __setitem__(self, name: str, value: Any) -> None:
        """A model may put back, or under another name, what it has read in a pass."""
        super().__setitem__(name, value.parameter if isinstance(value, StandsForWeight) else value)

    def __reduce__(self) -> NoReturn:
        raise _CannotPickle("A sharded model cannot be pickled. Save it with fsdpkit.save() or fsdpkit.export().")


@torch_private.never_traced
def _attribute(schedule: Schedule, parameter: nn.Parameter) -> Any:
    if schedule.computing and isinstance(parameter, ShardedTensor):
        weight = parameter._weight
        if weight is not None and weight.schedule is schedule:
            return schedule.attribute(weight)
    return parameter
