"""When and where each parameter and optimizer was made."""

import itertools
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fsdpkit.check.dry_run.watching import here
from fsdpkit.simulator.outcome import Site
from fsdpkit.simulator.process.patching import around


class Birth(NamedTuple):
    order: int
    sites: tuple[Site, ...]


_order = itertools.count()
parameters = WeakIdKeyDictionary()  # those that a module has registered; a deep copy's are not
optimizers: WeakKeyDictionary[Optimizer, Birth] = WeakKeyDictionary()


def sites_of(optimizer: Optimizer) -> tuple[Site, ...]:
    """Where it was built, and then where it is stepping."""
    return (*(optimizers[optimizer].sites if optimizer in optimizers else ()), *here())


def _note_parameter(module: nn.Module, name: str, parameter: Any) -> None:
    if parameter is not None and parameter not in parameters:
        parameters[parameter] = Birth(next(_order), here())


def _note_optimizer(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    optimizers[optimizer] = Birth(next(_order), here())


def install() -> None:
    register_module_parameter_registration_hook(_note_parameter)
    around(Optimizer, "__init__")(_note_optimizer)
