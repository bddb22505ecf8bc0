"""The classes that the weights of a split or replicated model have for a while, so that they act as one device's.

They are ordinary parameters in a pass and in a stock optimizer's step, where speed counts. At other times a script
may do anything with them, and two things would differ from one device:

- A gradient that is still to be averaged is one rank's. A WatchedParameter has it averaged before it is used.
- Weights lie on several GPUs, so a sum of their norms fails. A StageParameter brings the operands together.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import patches, torch_private
from fsdpkit.runtime.common.nested import find_tensors, map_tensors
from fsdpkit.runtime.common.operation_names import name_of, writes_to_first
from fsdpkit.runtime.parallel_model import live_models
from fsdpkit.runtime.placement.outputs import StageOutput, attract_in_place, attracting, plain


class GradientWatcher(Protocol):
    def before_gradient_use(self, weight: nn.Parameter) -> None: ...
    def after_gradient_assignment(self, weight: nn.Parameter) -> None: ...


watchers: WeakSet[GradientWatcher] = WeakSet()


def gradient_of(weight: Tensor) -> Tensor | None:
    """As it is now, whatever class the weight has."""
    if type(weight) is nn.Parameter:
        return weight.grad
    with torch_private.subclasses_off():
        return torch_private.STOCK_GRAD.__get__(weight)


def set_gradient(weight: Tensor, gradient: Tensor | None) -> None:
    if type(weight) is nn.Parameter:
        torch_private.STOCK_GRAD.__set__(weight, gradient)
        return
    with torch_private.subclasses_off():
        torch_private.STOCK_GRAD.__set__(weight, gradient)


class WatchedParameter(nn.Parameter):
    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        if torch_private.subclasses_are_on():  # a tool that has turned them off only looks on
            for watcher in list(watchers):
                watcher.before_gradient_use(self)
        gradient = gradient_of(self)
        return self.handed_over(gradient) if isinstance(self, StageParameter) else gradient  # it may have changed class

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        set_gradient(self, None if gradient is None else self._beside(gradient))
        for watcher in list(watchers):
            watcher.after_gradient_assignment(self)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def _beside(self, values: Tensor) -> Tensor:
        return values

    def detach(self) -> Tensor:  # type: ignore[override]
        """`nn.Parameter(weight)` insists on a detached tensor of the same class."""
        if torch_private.calling_code() is nn.Parameter.__new__.__code__:
            with torch_private.subclasses_off():
                return type(self)(super().detach())
        return super().detach()

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        with torch_private.subclasses_off():
            return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        with torch_private.subclasses_off():
            return super().__reduce_ex__(protocol)


class StageParameter(WatchedParameter):
    home: torch.device  # where the script has its own tensors

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in ("grad", "backward"):
            return _differentiate(function, args, kwargs, cls.home)
        # The first is how libraries find a weight's autograd node. In backward, a block runs as it ran in its pass.
        if (name in ("view_as", "expand_as") and args[0] is args[1]) or name is None or torch_private.in_backward():
            with torch_private.subclasses_off():
                return function(*args, **kwargs)
        aliases, named_aliases = map_tensors(_as_output, (args, kwargs))
        result = function(*aliases, **named_aliases)
        return (
            args[0]
            if args and isinstance(result, Tensor) and (result is aliases[0] or writes_to_first(name))
            else result
        )

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return torch_private.STOCK_DATA.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.is_cuda and self.is_cuda and values.device != self.device and _is_a_weights_memory(values):
            raise FsdpkitError(
                f"A weight on {self.device} cannot share its memory with one on {values.device}. For a copy, assign "
                ".data.clone(). For a tie, let both modules hold one nn.Parameter before the recipe."
            )
        values = self._beside(values)
        with torch_private.subclasses_off():
            torch_private.STOCK_DATA.__set__(self, values)

    def get_device(self) -> int:
        """`parameters_to_vector` asks this, and refuses weights on several GPUs."""
        return self.home.index if self.is_cuda else -1

    def handed_over(self, gradient: Tensor | None) -> Tensor | None:
        # In place, since a script may assign to its `.data`, or keep it.
        if type(gradient) is Tensor and gradient.is_cuda and gradient.device != self.home and not gradient.is_sparse:
            attract_in_place(gradient, self.home)
        return gradient

    def _beside(self, values: Tensor) -> Tensor:
        """A weight stays on its stage."""
        return plain(values).to(self.device) if values.is_cuda and self.is_cuda else values


@cache
def stage_parameter(home: torch.device) -> type[StageParameter]:
    kind = type(StageParameter.__name__, (StageParameter,), {"home": home})
    for each in (kind, StageOutput):
        patches.allow_in_foreach(each)
    return kind


def give_class(weights: Iterable[nn.Parameter], kind: type[nn.Parameter]) -> None:
    """A weight of the model's own subclass keeps that."""
    for weight in weights:
        if type(weight) is nn.Parameter or isinstance(weight, WatchedParameter):
            if isinstance(weight, StageParameter) and type(gradient := gradient_of(weight)) is StageOutput:
                torch_private.set_class(gradient, Tensor)
                vars(gradient).clear()
            torch_private.set_class(weight, kind)


def _is_a_weights_memory(values: Tensor) -> bool:
    with torch_private.subclasses_off():
        weights = (each for model in live_models for module in model.modules for each in module.parameters(False))
        storage = values.untyped_storage()
        return torch_private.storage_users(values) > 1 and any(each.untyped_storage() is storage for each in weights)


def _as_output(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, StageParameter):
        return tensor
    with torch_private.subclasses_off():
        alias = tensor.as_subclass(Tensor)
    return alias if alias.device == tensor.home else attracting(alias, tensor.home)


def _differentiate(function: Callable[..., Any], args: Any, kwargs: dict[str, Any], home: torch.device) -> Any:
    """Autograd needs the weights themselves, and its hooks need tensor subclasses on."""
    kinds = {tensor: type(tensor) for tensor in find_tensors((args, kwargs), 0) if isinstance(tensor, StageParameter)}
    give_class(kinds, nn.Parameter)
    try:
        gradients = function(*args, **kwargs)
    finally:
        for weight, kind in kinds.items():
            give_class([weight], kind)
    return map_tensors(lambda tensor: tensor if tensor.device == home else attracting(tensor, home), gradients)
