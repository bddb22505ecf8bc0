"""What a recipe has done to one split model, and the door through which its computation passes."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.overrides import TorchFunctionMode

from fsdpkit.plan.decisions import SplitPlan
from fsdpkit.runtime import patches, torch_private
from fsdpkit.runtime.common.autocast import autocast_if, needs_autocast
from fsdpkit.runtime.common.entry_points import look_for_new_weights, may_train
from fsdpkit.runtime.common.inventory import Inventory
from fsdpkit.runtime.common.nested import inputs_on, map_tensors, widen
from fsdpkit.runtime.common.optimizers import COUNTERS
from fsdpkit.runtime.common.stepping import STEP
from fsdpkit.runtime.distributed.ranks import rank_and_count
from fsdpkit.runtime.parallel_model import ParallelModel, find_parallel
from fsdpkit.runtime.placement.custom_functions import bring_together_in_backward
from fsdpkit.runtime.placement.micro_batches import MicroBatches
from fsdpkit.runtime.placement.outputs import attracting, hand_over, plain
from fsdpkit.runtime.placement.replicas import ReplicaReduction
from fsdpkit.runtime.placement.transfers import TransferCache, operands
from fsdpkit.runtime.placement.weights import WatchedParameter, give_class, stage_parameter
from fsdpkit.structure.norms import is_norm


class Pass(TorchFunctionMode):
    """The outermost call into a model. As a mode, it sees the code between stages, such as `attn(x) + x`."""

    def __init__(self, home: torch.device, brought_autocast: bool) -> None:
        super().__init__()
        self._home, self.transfers = home, TransferCache(home)
        self.brought_autocast = brought_autocast
        self.backward = torch_private.backward_id()
        self.stage: int | None = None  # of the module that is running, if it lies on one
        self.observer: Callable[[Any, Any, Any, Any], None] | None = None

    @property
    def is_recomputing(self) -> bool:
        return self.backward != torch_private.NOT_IN_BACKWARD

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        strays = self.transfers.strays
        result = self.transfers.call(function, args, kwargs or {})
        if self.transfers.strays != strays and torch_private.in_custom_function():
            bring_together_in_backward(operands(args, kwargs or {}), partial(Pass, self._home, brought_autocast=False))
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


class SplitModel(ParallelModel):
    plan: SplitPlan
    reduction: ReplicaReduction

    def __init__(
        self, plan: SplitPlan, devices: tuple[torch.device, ...], take_in_new_weights: Callable[["SplitModel"], None]
    ) -> None:
        super().__init__()
        self.plan, self.devices, self.device = plan, devices, devices[0]
        self.reduction = ReplicaReduction(self.device, overlaps=plan.gpus == 1, restyle=self.restyle)
        self.micro_batches = MicroBatches(plan.micro_batches, devices)
        self._take_in_new_weights, self._inventory = take_in_new_weights, Inventory()
        self._weights: dict[nn.Parameter, None] | None = None
        self._norms: list[nn.Module] = []
        self._kind: type[nn.Parameter] = nn.Parameter
        self.has_plain_weights = False  # in a pass, a move or a stock optimizer's step

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with no modules. Those that are copied with it join it."""
        return SplitModel, (self.plan, self.devices, self._take_in_new_weights)

    @property
    def weights(self) -> dict[nn.Parameter, None]:
        if self._weights is None:
            self.count_weights()
        return self._weights or {}

    @property
    def in_pass(self) -> bool:
        return self.open_pass() is not None

    def count_weights(self) -> None:
        """Take the weights that the modules have now for the model's."""
        tables = (torch_private.parameter_table(module) for module in self.modules)
        self._weights = {each: None for table in tables for each in table.values() if isinstance(each, nn.Parameter)}
        self._norms = [module for module in self.modules if is_norm(module)]
        give_class(self._weights, self._kind)
        for entry_points in self.modules.values():  # in a copy, this is the first that we see of them
            entry_points.wrap_methods()

    def manages(self, weight: torch.Tensor) -> bool:
        return weight in self.weights

    def open_pass(self) -> Pass | None:
        """A backward that runs modules again is outside the pass that may have called it."""
        current = _open.passes.get(self)
        return current if current and current.backward == torch_private.backward_id() else None

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any, is_scripts: bool) -> Any:
        """Call `function` as a pass: one that the script has made, or else a part of one that backward repeats."""
        args, kwargs = map_tensors(plain, (args, kwargs))
        with self.new_pass(function, is_scripts) as current:
            if is_scripts:
                args, kwargs = inputs_on(self.device, (args, kwargs))
            output = function(*args, **kwargs)
        if not is_scripts:  # the checkpointed code around this call may add to it what is on another GPU
            return map_tensors(lambda tensor: attracting(tensor, tensor.device), output)
        # A caller outside autocast expects fp32, to compute a loss for one.
        return map_tensors(lambda t: hand_over(widen(t) if current.brought_autocast else t, self.device), output)

    def step(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """A framework keeps what a step returns, so all of that goes to the first GPU."""
        with self.new_pass(name):
            output = function(*args, **kwargs)
        return map_tensors(lambda tensor: tensor.to(self.device) if tensor.is_cuda else tensor, output)

    @contextmanager
    def new_pass(self, entry: Hashable, is_scripts: bool = True) -> Iterator[Pass]:
        is_forward = not torch_private.in_backward()
        current = Pass(self.device, is_scripts and needs_autocast(self.plan.precision, self.device))
        mode = current if self.plan.gpus > 1 else nullcontext()
        with self.plain_weights() if is_forward else nullcontext():
            if is_forward:
                self._prepare_for_forward()
            outer, _open.passes[self] = _open.passes.get(self), current
            try:
                with autocast_if(current.brought_autocast, self.plan.precision, self.device), mode:
                    yield current
            finally:
                current.transfers.forget()
                del _open.passes[self]
                if outer:
                    _open.passes[self] = outer

    @contextmanager
    def plain_weights(self) -> Iterator[None]:
        before = self.has_plain_weights and self.in_pass
        self._use_plain_weights(True)
        try:
            yield
        finally:
            self._use_plain_weights(before)

    @torch.compiler.disable
    def restyle(self) -> None:
        """Give the weights the class that they need now: see `weights.py`."""
        kind: type[nn.Parameter] = nn.Parameter
        if self.plan.gpus > 1 and self.device.type == "cuda" and not self.has_plain_weights:
            kind = stage_parameter(self.device)
        elif self.reduction.needs_watching:
            patches.allow_in_foreach(kind := WatchedParameter)
        if kind is not self._kind:
            self._kind = kind
            give_class(self.weights, kind)

    def adopt(self, optimizer: Optimizer) -> None:
        """Its state follows the weights at each step, since they may be moved at any time."""

    def before_update(self, optimizer: Optimizer, weights: Sequence[torch.Tensor]) -> None:
        self.reduction.after_update()
        # GradScaler sums this over the GPUs, and a fused optimizer skips its step only if it is exactly 1.
        if isinstance(overflowed := getattr(optimizer, "found_inf", None), torch.Tensor):
            overflowed.clamp_(max=1)
        if isinstance(optimizer, LBFGS):  # it joins all weights into one vector
            return
        # Any other library's optimizer may compute across weights too.
        if type(optimizer).__module__.startswith("torch.") or torch_private.compiles_its_step(optimizer):
            self._use_plain_weights(True)
        ours = set(map(id, weights))
        for group in optimizer.param_groups if self.device.type == "cuda" else ():
            for weight in (weight for weight in group["params"] if id(weight) in ours):
                _follow(optimizer, weight, group)

    def after_update(self, weights: Sequence[torch.Tensor]) -> None:
        self.reduction.drift.note_update(weights)
        self._use_plain_weights(self.in_pass)

    def _use_plain_weights(self, needed: bool) -> None:
        self.has_plain_weights = needed
        self.restyle()

    @torch.compiler.disable
    def _prepare_for_forward(self) -> None:
        STEP.forget()
        look_for_new_weights(self, self._inventory, self._take_in_new_weights)
        if rank_and_count()[1] > 1:
            self.reduction.watch(self.weights, self._norms)
            if may_train() or self.reduction.drift.by_own_gradients:
                self.reduction.drift.remove(list(self.weights))


def find_split(module: nn.Module) -> list[SplitModel]:
    return [parallel for parallel in find_parallel(module) if isinstance(parallel, SplitModel)]


def _follow(optimizer: Optimizer, weight: torch.Tensor, group: dict[str, Any]) -> None:
    """State is left behind if it was made or loaded while the model was elsewhere, or moved by the script."""
    state, device = optimizer.state.get(weight, {}), weight.device
    for key, value in state.items():
        if isinstance(value, torch.Tensor) and value.device != device:
            counts_on_cpu = key in COUNTERS and not (group.get("fused") or group.get("capturable"))
            may_offload = not type(optimizer).__module__.startswith("torch.")
            if value.is_cuda or not (counts_on_cpu or may_offload):
                state[key] = value.to(device)
