"""Each module's place in a split: how it is called, and where `.to()` takes it. Instances change; classes never do.

Everything here is kept on the modules as plain objects and partials, so that it follows them into a copy or a pickle.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.autocast import refuse_other_dtype
from fsdpkit.runtime.common.entry_points import own_methods
from fsdpkit.runtime.common.nested import find_tensors
from fsdpkit.runtime.common.wrapping import around
from fsdpkit.runtime.placement.model import Pass, SplitModel
from fsdpkit.runtime.placement.randomness import RandomStates

Conversion = Callable[[Tensor], Tensor]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class ModulePlacement:
    def __init__(self, split: SplitModel, module: nn.Module, stage: int, is_whole: bool) -> None:
        self.split, self.module = split, module
        self.stage = stage  # of its own weights
        self.is_whole = is_whole  # whether all that is below it is on that stage too
        self._random_states = RandomStates()
        # Kinds of call in which it used no tensor from another GPU. Torch's own layers never do.
        self._self_contained: set[object] = set()
        self._is_torchs = type(module).__module__.startswith("torch.nn.") and next(module.children(), None) is None
        split.modules[module] = stage

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.split.modules[self.module] = self.stage

    def install(self) -> None:
        module = self.module
        self.split.attach(module)
        if type(module).forward is not nn.Module.forward or "forward" in vars(module):
            module.forward = around(module.forward, _forward, self)
        for name in own_methods(type(module)):  # type: ignore[arg-type]
            if name not in vars(module):
                vars(module)[name] = around(getattr(module, name), _other_method, self)
        setattr(module, torch_private.CONVERSION_METHOD, partial(_convert, self))

    @property
    def device(self) -> torch.device:
        return self.split.devices[self.stage]

    @property
    def is_parked(self) -> bool:
        """After `model.cpu()` it is the plain model, until it is moved to a GPU again."""
        weight = next(self.module.parameters(), None)
        return weight is not None and weight.device.type != self.device.type

    def run_on_stage(self, current: Pass, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Bring the arguments here, and run with this GPU as the current one."""
        crossings, device = current.crossings, self.device
        with current.looking_away():
            self._repeat_randomness(current, (args, kwargs))
            arrivals: list[tuple[Tensor, Tensor, int]] = []

            def bring(value: Any) -> Any:
                if isinstance(value, tuple):
                    members = [bring(member) for member in value]
                    if all(new is old for new, old in zip(members, value, strict=True)):
                        return value
                    return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
                if isinstance(value, Tensor) and (moved := crossings.bring(value, device)) is not value:
                    arrivals.append((value, moved, torch_private.write_count(moved)))
                    return moved
                return value

            args, kwargs = bring(args), {name: bring(value) for name, value in kwargs.items()}
            crossings.drop_large_copies(but=[moved for _, moved, _ in arrivals])
            kind = self._kind_of_call(args, kwargs)
        is_known = kind is not None and (self._is_torchs or kind in self._self_contained)
        outer, strays = (current.stage, crossings.stage, crossings.pinned), crossings.strays
        current.stage, crossings.stage, crossings.pinned = self.stage, device, True
        try:
            with (
                current.looking_away() if is_known and not current.observer else nullcontext(),
                torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            ):
                output = forward(*args, **kwargs)
        finally:
            current.stage, crossings.pinned = outer[0], outer[2]
            if crossings.pinned:  # called from inside another stage, which now has a stray result
                crossings.stage = outer[1]
                crossings.strays += 1
        if crossings.strays == strays:
            self._self_contained.add(kind)
        for original, moved, writes in arrivals:
            if torch_private.write_count(moved) != writes:  # as by ReLU(inplace=True): the caller must see it
                original.copy_(moved)
        return output

    def _kind_of_call(self, args: Any, kwargs: Any) -> object:
        """None if a list or a dict holds tensors from elsewhere. It is passed as it is, since forward may change it."""
        values = (*args, *kwargs.values())
        if any(t.is_cuda and t.device != self.device for t in find_tensors(values, objects_deep=0)):
            return None
        described = (value if isinstance(value, bool) else type(value).__name__ for value in values)
        return self.module.training, torch.is_grad_enabled(), *kwargs, *described

    def _repeat_randomness(self, current: Pass, arguments: Any) -> None:
        arriving = next(find_tensors(arguments, objects_deep=0), None)
        if arriving is None or not arriving.is_cuda or arriving.device == self.device or not self.module.training:
            return
        if arriving.layout is torch.strided:
            repeat = self._random_states.rewind if current.is_recomputing else self._random_states.keep
            repeat(arriving, self.device)


def _forward(seat: ModulePlacement, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    split = seat.split
    if (current := split.open_pass()) is None:
        if seat.is_parked:
            return forward(*args, **kwargs)
        return split.run(partial(_forward, seat, forward), args, kwargs)
    if not seat.is_whole:
        if current.observer or current.is_recomputing or not split.micro_batches.applies_to(seat.module):
            return forward(*args, **kwargs)
        return split.micro_batches.run(current, seat.module, forward, args, kwargs)
    if current.stage == seat.stage or split.plan.gpus == 1:
        return forward(*args, **kwargs)
    return seat.run_on_stage(current, forward, args, kwargs)


def _other_method(seat: ModulePlacement, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Such as `generate`. One that is given no tensor, like configure_optimizers(), computes nothing."""
    if seat.split.open_pass() or next(find_tensors((args, kwargs)), None) is None or seat.is_parked:
        return method(*args, **kwargs)
    return seat.split.run(method, args, kwargs)


def _convert(seat: ModulePlacement, conversion: Conversion, *args: Any, **kwargs: Any) -> Any:
    """A move to any GPU is a move to each module's own."""
    if isinstance(conversion, partial) and conversion.func is _move:  # a parent's
        conversion = conversion.args[0]
    result = conversion(torch.empty(0, dtype=torch.float32, device="cpu"))
    refuse_other_dtype(result)
    if result.is_cuda and seat.device.type == "cuda":
        conversion = partial(_move, conversion, seat.device)
    return getattr(type(seat.module), torch_private.CONVERSION_METHOD)(seat.module, conversion, *args, **kwargs)


def _move(asked: Conversion, device: torch.device, tensor: Tensor) -> Tensor:
    if tensor.ndim in _CHANNELS_LAST and not asked(torch.empty((2,) * tensor.ndim, device="cpu")).is_contiguous():
        return tensor.to(device, memory_format=_CHANNELS_LAST[tensor.ndim])
    return tensor.to(device)
