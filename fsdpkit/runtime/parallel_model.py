"""One interface for a model under a recipe, so that callers need not know whether it is sharded or split.

A **pass** is the outermost call into a model: its `forward`, another of its methods, or a framework's step. In a
pass autocast is on, sharded weights are gathered when they are read, and tensors cross to the GPU that needs them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from fsdpkit.plan.decisions import Plan, SplitPlan

# Each module with weights keeps its `EntryPoints` under this name, which lead to its ParallelModel.
ATTRIBUTE = "_fsdpkit"

live_models: WeakSet["ParallelModel"] = WeakSet()


class GradientReduction(ABC):
    """Averages the ranks' gradients. It has the switch that accumulation uses, under DDP's name and FSDP2's."""

    syncing = True  # False during the early micro-batches of an accumulation

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = before

    def set_syncing(self, syncing: bool) -> None:
        self.syncing = syncing

    @abstractmethod
    def finish(self) -> None:
        """A collective. Average whatever backward has left unaveraged."""

    @abstractmethod
    def agree_before_saving(self) -> None:
        """A collective. Remove what differs between the ranks, such as statistics that no backward has averaged."""


class ParallelModel(ABC):
    """What a recipe has done to one model."""

    plan: Plan | SplitPlan
    device: torch.device  # where the script has its own tensors
    reduction: GradientReduction

    def __init__(self) -> None:
        self.modules: dict[nn.Module, Any] = {}  # those with weights in or below them, and their entry points
        live_models.add(self)

    # These two are put on the user's model, and follow it into a copy.
    def no_sync(self) -> AbstractContextManager[None]:
        return self.reduction.no_sync()

    def set_syncing(self, syncing: bool) -> None:
        self.reduction.set_syncing(syncing)

    @property
    @abstractmethod
    def in_pass(self) -> bool: ...

    @abstractmethod
    def new_pass(self, entry: Hashable) -> AbstractContextManager[Any]:
        """`entry` tells passes of one kind from others."""

    @abstractmethod
    def step(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a framework's step, such as `training_step`, as a pass. The framework has moved the batch."""

    @abstractmethod
    def manages(self, weight: torch.Tensor) -> bool: ...

    @abstractmethod
    def adopt(self, optimizer: Optimizer) -> None:
        """Lay out the state that an optimizer of these weights has, or will load. May be called again."""

    @abstractmethod
    def before_update(self, optimizer: Optimizer, weights: Sequence[torch.Tensor]) -> None:
        """`optimizer` is about to read the gradients of `weights`."""

    @abstractmethod
    def after_update(self, weights: Sequence[torch.Tensor]) -> None: ...


def find_parallel(module: nn.Module) -> list[ParallelModel]:
    """For a model under a recipe, a part of one, or a module around some, such as torch.compile's."""
    return list(dict.fromkeys(vars(part)[ATTRIBUTE].model for part in module.modules() if ATTRIBUTE in vars(part)))


@contextmanager
def computing(model: nn.Module) -> Iterator[None]:
    """Treat a block of a script as the inside of the model: autocast is on, and weights are gathered a unit at a time.

    A script may compute with a weight anywhere, as in `hidden @ model.embed.weight.T`. In here that is faster.
    """
    with ExitStack() as passes:
        for parallel in find_parallel(model):
            if not parallel.in_pass:
                passes.enter_context(parallel.new_pass("script"))
        yield
