"""Each module's place in a split: how it is called, and where `.to()` takes it. Instances change; classes never do.

Everything here is kept on the modules as plain objects and partials, so that it follows them into a copy or a pickle.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.autocast import refuse_other_dtype
from fsdpkit.runtime.common.entry_points import EntryPoints, Method, Wrapper
from fsdpkit.runtime.common.nested import find_tensors
from fsdpkit.runtime.placement.model import Pass, SplitModel
from fsdpkit.runtime.placement.randomness import RandomStates
from fsdpkit.runtime.placement.transfers import TransferCache

Conversion = Callable[[Tensor], Tensor]

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class ModulePlacement(EntryPoints):
    model: SplitModel

    def __init__(
        self, split: SplitModel, module: nn.Module, path: str, wrappers: Sequence[Wrapper], stage: int, is_whole: bool
    ) -> None:
        super().__init__(split, module, path, wrappers)
        self.stage = stage  # of its own weights
        self.is_whole = is_whole  # whether all that is below it is on that stage too
        self._random_states = RandomStates()
        # Kinds of call in which it used no tensor from another GPU. Torch's own layers never do.
        self._self_contained: set[object] = set()
        self._is_torchs = type(module).__module__.startswith("torch.nn.") and next(module.children(), None) is None
        split.modules[module] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.model.modules.setdefault(self.module, self)

    def install(self) -> None:
        super().install()
        setattr(self.module, torch_private.CONVERSION_METHOD, partial(_convert, self))

    def enter(self, name: str, method: Method, raw: Method, args: Any, kwargs: Any) -> Any:
        split = self.model
        if (current := split.open_pass()) is None:
            return self._enter_from_outside(name, method, raw, args, kwargs)
        if self.opened_pass:
            self.note_inner_call()
        if name != "forward":
            return method(*args, **kwargs)
        if not self.is_whole:
            if current.observer or current.is_recomputing or not split.micro_batches.applies_to(self.module):
                return method(*args, **kwargs)
            return split.micro_batches.run(current, self.module, method, args, kwargs)
        if current.stage == self.stage or split.plan.gpus == 1:
            return method(*args, **kwargs)
        return self.run_on_stage(current, method, getattr(raw, "__func__", raw), args, kwargs)

    @torch.compiler.disable(recursive=False)
    def _enter_from_outside(self, name: str, method: Method, raw: Method, args: Any, kwargs: Any) -> Any:
        if self.is_parked or not self.computes(name, args, kwargs):
            return method(*args, **kwargs)
        self.wrap_methods()
        is_scripts = self.opened_pass or not torch_private.in_backward()
        output = self.model.run(
            lambda *now, **named: self.enter(name, method, raw, now, named), args, kwargs, is_scripts
        )
        self.opened_pass = is_scripts
        return output

    @property
    def device(self) -> torch.device:
        return self.model.devices[self.stage]

    @property
    def is_parked(self) -> bool:
        """After `model.cpu()` it is the plain model, until it is moved to a GPU again."""
        weight = next(self.module.parameters(), None)
        return weight is not None and weight.device.type != self.device.type

    def run_on_stage(self, current: Pass, forward: Method, code: object, args: Any, kwargs: Any) -> Any:
        """Bring the arguments here, and run with this GPU as the current one. `code` tells a replaced forward."""
        transfers, device = current.transfers, self.device
        with current.looking_away():
            self._repeat_randomness(current, (args, kwargs))
            arrivals: list[tuple[Tensor, Tensor, int]] = []
            bring = partial(_bring, transfers, device, arrivals)
            args, kwargs = bring(args), {name: bring(value) for name, value in kwargs.items()}
            transfers.drop_large_copies(but=[moved for _, moved, _ in arrivals])
            kind = self._kind_of_call(id(code), args, kwargs)
        is_known = kind is not None and (
            (self._is_torchs and code is type(self.module).forward) or kind in self._self_contained
        )
        outer, strays = (current.stage, transfers.stage, transfers.pinned), transfers.strays
        current.stage, transfers.stage, transfers.pinned = self.stage, device, True
        try:
            with (
                current.looking_away() if is_known and not current.observer else nullcontext(),
                torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
            ):
                output = forward(*args, **kwargs)
        except RuntimeError as error:
            if not (is_known and "same device" in str(error) and "cpu" not in str(error)):
                raise
            raise FsdpkitError(
                f"`{self.path}` uses a tensor from another GPU, which it did not do on its first call. Pass that "
                "tensor to it as an argument, or give both modules one GPU with placement=."
            ) from error
        finally:
            current.stage, transfers.pinned = outer[0], outer[2]
            if transfers.pinned:  # called from inside another stage, which now has a stray result
                transfers.stage = outer[1]
                transfers.strays += 1
        if transfers.strays == strays:
            self._self_contained.add(kind)
        for original, moved, writes in arrivals:
            if torch_private.write_count(moved) != writes:  # as by ReLU(inplace=True): the caller must see it
                original.copy_(moved)
        return output

    def _kind_of_call(self, code: int, args: Any, kwargs: Any) -> object:
        """None if a list or a dict holds tensors from elsewhere. It is passed as it is, since forward may change it."""
        values = (*args, *kwargs.values())
        if any(t.is_cuda and t.device != self.device for t in find_tensors(values, objects_deep=0)):
            return None
        described = (value if isinstance(value, bool) else type(value).__name__ for value in values)
        return code, self.module.training, torch.is_grad_enabled(), *kwargs, *described

    def _repeat_randomness(self, current: Pass, arguments: Any) -> None:
        arriving = next(find_tensors(arguments, objects_deep=0), None)
        if arriving is None or not arriving.is_cuda or arriving.device == self.device or not self.module.training:
            return
        if arriving.layout is torch.strided and not torch_private.in_functorch():
            repeat = self._random_states.rewind if current.is_recomputing else self._random_states.keep
            repeat(arriving, self.device)


def _bring(
    transfers: TransferCache, device: torch.device, arrivals: list[tuple[Tensor, Tensor, int]], value: Any
) -> Any:
    """No closure, since one that calls itself would keep `arrivals` until garbage is collected."""
    if isinstance(value, tuple):
        members = [_bring(transfers, device, arrivals, member) for member in value]
        if all(new is old for new, old in zip(members, value, strict=True)):
            return value
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    if isinstance(value, Tensor) and (moved := transfers.bring(value, device)) is not value:
        arrivals.append((value, moved, torch_private.write_count(moved)))
        return moved
    return value


def _convert(placement: ModulePlacement, conversion: Conversion, *args: Any, **kwargs: Any) -> Any:
    """A move to any GPU is a move to each module's own."""
    if not placement.model.has_plain_weights:
        with placement.model.plain_weights():
            return _convert(placement, conversion, *args, **kwargs)
    if isinstance(conversion, partial) and conversion.func is _move:  # a parent's
        conversion = conversion.args[0]
    result = conversion(torch.empty(0, dtype=torch.float32, device="cpu"))
    refuse_other_dtype(result)
    if result.is_cuda and placement.device.type == "cuda":
        conversion = partial(_move, conversion, placement.device)
    module = placement.module
    return getattr(type(module), torch_private.CONVERSION_METHOD)(module, conversion, *args, **kwargs)


def _move(asked: Conversion, device: torch.device, tensor: Tensor) -> Tensor:
    if tensor.ndim in _CHANNELS_LAST and not asked(torch.empty((2,) * tensor.ndim, device="cpu")).is_contiguous():
        return tensor.to(device, memory_format=_CHANNELS_LAST[tensor.ndim])
    return tensor.to(device)
