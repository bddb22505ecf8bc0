"""What a recipe has done to one split model, and the door through which its computation passes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.decisions import SplitPlan
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.autocast import autocast_if, needs_autocast
from fsdpkit.runtime.common.nested import inputs_on, map_tensors, widen
from fsdpkit.runtime.common.wrapping import around
from fsdpkit.runtime.distributed.ranks import rank_and_count
from fsdpkit.runtime.placement.micro_batches import MicroBatches
from fsdpkit.runtime.placement.outputs import attracting, hand_over, plain
from fsdpkit.runtime.placement.replicas import ReplicaReduction
from fsdpkit.runtime.placement.transfers import TransferCache
from fsdpkit.structure.norms import is_norm

_ATTRIBUTE = "_fsdpkit_split"

live_splits: WeakSet["SplitModel"] = WeakSet()


class Pass(TorchFunctionMode):
    """The outermost call into a model. As a mode, it sees the code between stages, such as `attn(x) + x`."""

    def __init__(self, home: torch.device, brought_autocast: bool) -> None:
        super().__init__()
        self.crossings = TransferCache(home)
        self.brought_autocast = brought_autocast
        self.backward = torch_private.backward_id()
        self.stage: int | None = None  # of the module that is running, if it lies on one
        self.observer: Callable[[Any, Any, Any, Any], None] | None = None

    @property
    def is_recomputing(self) -> bool:
        return self.backward != torch_private.NOT_IN_BACKWARD

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.crossings.call(function, args, kwargs or {})
        if self.observer:
            self.observer(function, args, kwargs or {}, result)
        return result

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        """Leave the mode, so that operations cost what they do without a split."""
        if torch_private.innermost_function_mode() is not self:
            yield
            return
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()


class _Open(threading.local):
    def __init__(self) -> None:
        self.passes: dict[SplitModel, Pass | None] = {}


_open = _Open()


class SplitModel:
    def __init__(self, plan: SplitPlan, devices: tuple[torch.device, ...]) -> None:
        self.plan, self.devices = plan, devices
        self.modules: dict[nn.Module, int] = {}  # and the stage of their own weights
        self.reduction = ReplicaReduction(self.device, overlaps=plan.gpus == 1)
        self.micro_batches = MicroBatches(plan.micro_batches, devices)
        self._norms: list[nn.Module] | None = None
        live_splits.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no modules. Those that are copied with it join it."""
        return SplitModel, (self.plan, self.devices)

    @property
    def device(self) -> torch.device:
        """The first GPU, where the script has its own tensors."""
        return self.devices[0]

    def attach(self, module: nn.Module) -> None:
        vars(module)[_ATTRIBUTE] = self

    def no_sync(self) -> AbstractContextManager[None]:
        return self.reduction.no_sync()

    def set_syncing(self, syncing: bool) -> None:
        self.reduction.set_syncing(syncing)

    def weights(self) -> Iterator[nn.Parameter]:
        tables = (torch_private.parameter_table(module) for module in self.modules)
        return (weight for table in tables for weight in table.values() if weight is not None)

    def open_pass(self) -> Pass | None:
        """A backward that runs modules again is outside the pass that may have called it."""
        current = _open.passes.get(self)
        return current if current and current.backward == torch_private.backward_id() else None

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `function` as a pass."""
        args, kwargs = map_tensors(plain, (args, kwargs))
        with self.new_pass() as current:
            if not current.is_recomputing:
                args, kwargs = inputs_on(self.device, (args, kwargs))
            output = function(*args, **kwargs)
        if current.is_recomputing:  # the checkpointed code around this call may add to it what is on another GPU
            return map_tensors(lambda tensor: attracting(tensor, tensor.device), output)
        # A caller outside autocast expects fp32, to compute a loss for one.
        return map_tensors(lambda t: hand_over(widen(t) if current.brought_autocast else t, self.device), output)

    def step(self, _name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a framework's step as a pass. It keeps what a step returns, so all of that goes to the first GPU."""
        with self.new_pass():
            output = function(*args, **kwargs)
        return map_tensors(lambda tensor: tensor.to(self.device) if tensor.is_cuda else tensor, output)

    def meeting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, in which tensors from several GPUs may meet, as in a norm of all the gradients."""
        return around(function, _meet, self.device)

    @contextmanager
    def new_pass(self) -> Iterator[Pass]:
        is_forward = torch_private.backward_id() == torch_private.NOT_IN_BACKWARD
        if is_forward and rank_and_count()[1] > 1:
            self._watch_copies()
        current = Pass(self.device, is_forward and needs_autocast(self.plan.precision, self.device))
        outer, _open.passes[self] = _open.passes.get(self), current
        mode = current if self.plan.gpus > 1 else nullcontext()
        try:
            with autocast_if(current.brought_autocast, self.plan.precision, self.device), mode:
                yield current
        finally:
            current.crossings.forget()
            del _open.passes[self]
            if outer:
                _open.passes[self] = outer

    def _watch_copies(self) -> None:
        if self._norms is None:
            self._norms = [module for module in self.modules if is_norm(module)]
        for module in self.modules:
            for name, child in module.named_children():
                if _ATTRIBUTE not in vars(child) and any(weight.requires_grad for weight in child.parameters()):
                    raise FsdpkitError(
                        f"`{name}` was added to {type(module).__name__} after the recipe was applied, so the ranks "
                        "would each train their own. Finish building the model first."
                    )
        self.reduction.watch(self.weights(), self._norms)


def _meet(home: torch.device, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with Pass(home, brought_autocast=False):
        return function(*args, **kwargs)


def find_split(module: nn.Module) -> list[SplitModel]:
    """For a split model, a part of one, or a module around some."""
    return list(dict.fromkeys(vars(part)[_ATTRIBUTE] for part in module.modules() if _ATTRIBUTE in vars(part)))
