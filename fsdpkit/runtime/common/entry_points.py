"""Wrap the methods through which a model computes. Instances change; classes never do.

Note [Replaced methods]

Libraries replace `module.forward` after a recipe has been applied: TRL for a fused head, Accelerate for autocast.
Nothing tells us of the assignment, so each call of the module first checks whether its forward is still the one that
we wrapped, and wraps the new one if not. The new one may call the old, so only the outermost applies transforms.

An entry is a true bound method that finds its module's state at each call. So it has the `__func__` and signature
that libraries look for, and in a deep copy it belongs to the copy.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, update_wrapper, wraps
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.inventory import Inventory
from fsdpkit.runtime.common.nested import find_tensors
from fsdpkit.runtime.parallel_model import ATTRIBUTE, ParallelModel, live_models
from fsdpkit.structure.paths import join

Method = Callable[..., Any]
Wrapper = Callable[..., Any]  # called as wrapper(forward, *args, **kwargs)

_FRAMEWORKS = ("torch", "lightning", "pytorch_lightning", "torchmetrics")
_LIGHTNING_STEPS = {"training_step", "validation_step", "test_step", "predict_step"}
# These take tensors in order to store them, not to compute.
_STORING = ("load", "save", "init", "set_", "register_")
_IS_ENTRY = "_fsdpkit_entry"


class EntryPoints:
    """The ways into one module. Each layout says what happens in them. This class serves a module with no weights."""

    def __init__(self, model: ParallelModel, module: nn.Module, path: str, wrappers: Sequence[Wrapper]) -> None:
        self.model, self.module, self.path = model, module, path
        self._wrappers = wrappers  # the transforms of its forward, innermost first
        self._wrapped: dict[str, Any] = {}
        self._outermost: object = None
        # Whether the script itself made its last call. If the script checkpoints that, backward must repeat it alike.
        self.opened_pass = False

    def __getstate__(self) -> dict[str, Any]:
        """A pickle keeps only the name of a bound method, so what is loaded from one must be wrapped again."""
        return vars(self) | {"_wrapped": {}, "_outermost": None}

    def install(self) -> None:
        vars(self.module).update({ATTRIBUTE: self, torch_private.CALL_METHOD: partial(_call, self)})
        vars(self.module)["__prepare_scriptable__"] = refuse_torchscript

    def for_shallow_copy(self, module: nn.Module) -> "EntryPoints":
        """Meta-learning libraries copy a module's attributes, ours among them, to a module with other weights."""
        twin, attributes = copy.copy(self), vars(module)
        twin.module, twin._wrapped = module, {}
        for name, value in list(attributes.items()):
            if isinstance(value, MethodType) and value.__self__ is self.module and name in self._wrapped:
                attributes[name] = MethodType(value.__func__, module)
        EntryPoints.install(twin)
        return twin

    @torch.compiler.disable
    def wrap_methods(self) -> None:
        """Again whenever one may have been replaced. See Note [Replaced methods]."""
        module, attributes = self.module, vars(self.module)
        has_forward = type(module).forward is not nn.Module.forward or "forward" in attributes
        for name in ("forward", *own_methods(type(module)))[not has_forward :]:  # type: ignore[arg-type]
            if name not in attributes or attributes[name] is not self._wrapped.get(name):
                attributes[name] = self._wrapped[name] = _as_entry(module, name)
        if isinstance(forward := attributes.get("forward"), MethodType | partial):
            self._outermost = forward.__func__ if isinstance(forward, MethodType) else forward.args[2]

    def enter(self, name: str, method: Method, raw: Method, args: Any, kwargs: Any) -> Any:
        """Call `method`, which is `raw` with the module's transforms around it."""
        return method(*args, **kwargs)

    @torch_private.never_traced
    def note_inner_call(self) -> None:
        self.opened_pass = torch_private.in_backward()

    def computes(self, name: str, args: Any, kwargs: Any) -> bool:
        """A method that is given no tensor, like configure_optimizers(), opens no pass."""
        return name == "forward" or next(find_tensors((args, kwargs)), None) is not None


def may_train() -> bool:
    """Whether a backward may follow a pass that begins now. Reentrant checkpointing runs it without gradients."""
    return torch.is_grad_enabled() or torch_private.in_custom_function()


def look_for_new_weights(model: Any, inventory: Inventory, take_in: Callable[[Any], None]) -> None:
    if may_train() and not torch_private.in_functorch() and inventory.may_have_changed():
        if any(new_weights(model)):
            take_in(model)
        inventory.take(model.modules, model.manages)


def new_weights(model: ParallelModel) -> Iterator[tuple[EntryPoints, str]]:
    """Trainable weights that were added after the recipe, each by its name below the nearest module that we know."""
    for module, entry_points in model.modules.items():
        for name in _unmanaged(model, module):
            yield entry_points, name


def refuse_torchscript() -> NoReturn:
    raise FsdpkitError(
        "A model under a recipe cannot be scripted, nor a sharded one traced. Load fsdpkit.full_state_dict(model) "
        "into a plain model, and use that."
    )


def refuse_new_weight(entry_points: EntryPoints, name: str) -> None:
    raise FsdpkitError(
        f"`{join(entry_points.path, name)}` was created while the model ran, so the ranks would each train their own. "
        "Create it before the first forward, or run one batch through the model before the recipe is applied."
    )


@cache
def own_methods(cls: type) -> list[str]:
    """The public methods that the model's authors added, such as `generate` or `training_step`."""
    bases = [base for base in cls.__mro__ if base.__module__.partition(".")[0] in _FRAMEWORKS]
    inherited = {name for base in bases for name in vars(base)} - _LIGHTNING_STEPS
    return [
        name
        for name in dir(cls)
        if not name.startswith(("_", *_STORING))
        and "state_dict" not in name
        and name not in inherited
        and inspect.isfunction(inspect.getattr_static(cls, name))
    ]


def _unmanaged(model: ParallelModel, module: nn.Module) -> list[str]:
    names = []
    for name, weight in dict.items(torch_private.parameter_table(module)):
        if weight is not None and not model.manages(weight) and _is_new(weight):
            names.append(name)
    for path, child in torch_private.child_table(module).items():
        if child is not None and child not in model.modules and _is_unclaimed(child):
            names += [join(path, name) for name in _unmanaged(model, child)]
    return names


def _is_unclaimed(module: nn.Module) -> bool:
    return type(vars(module).get(ATTRIBUTE)) in (type(None), EntryPoints)


def _is_new(weight: torch.Tensor) -> bool:
    """`torch.func.functional_call` puts other tensors in the weights' places for a while."""
    is_trainable = isinstance(weight, nn.Parameter) and weight.requires_grad
    return is_trainable and not any(other.manages(weight) for other in live_models)


def _call(entry_points: EntryPoints, /, *args: Any, **kwargs: Any) -> Any:
    module = entry_points.module
    caller = module if torch.compiler.is_dynamo_compiling() else torch_private.module_being_called()
    if caller is not module and isinstance(caller, nn.Module) and vars(caller).get(ATTRIBUTE) is entry_points:
        module, entry_points = caller, entry_points.for_shallow_copy(caller)
    if vars(module).get("forward") is not entry_points._wrapped.get("forward", entry_points):
        entry_points.wrap_methods()
    return getattr(type(module), torch_private.CALL_METHOD)(module, *args, **kwargs)


def _as_entry(module: nn.Module, name: str) -> Any:
    method = getattr(module, name)
    if isinstance(method, MethodType) and method.__self__ is module:
        function = method.__func__
        if getattr(function, _IS_ENTRY, None) is function:
            return method
        is_of_class = function is getattr(type(module), name, None)
        return MethodType(_class_entry(name, function) if is_of_class else _entry(name, function, function), module)
    if not callable(method) or (isinstance(method, partial) and method.func is _enter_callable):
        return method
    # Not its annotations or attributes, which may not pickle.
    return update_wrapper(partial(_enter_callable, module, name, method), method, ("__name__", "__doc__"), ())


@cache
def _class_entry(name: str, function: Method) -> Method:
    """It looks the method up at each call, since a library may patch the class after the recipe."""
    return _entry(name, function, None)


def _entry(name: str, like: Method, function: Method | None) -> Method:
    @wraps(like)  # Transformers and Lightning read signatures
    def entry(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return _enter(module, name, entry, MethodType(function or getattr(type(module), name), module), args, kwargs)

    setattr(entry, _IS_ENTRY, entry)  # itself, since `wraps` copies attributes to whatever wraps this in turn
    return entry


def _enter_callable(module: nn.Module, name: str, method: Method, /, *args: Any, **kwargs: Any) -> Any:
    return _enter(module, name, method, method, args, kwargs)


def _enter(module: nn.Module, name: str, entry: object, raw: Method, args: Any, kwargs: Any) -> Any:
    entry_points: EntryPoints | None = vars(module).get(ATTRIBUTE)
    if entry_points is None:
        return raw(*args, **kwargs)
    method = raw
    if entry is entry_points._outermost:
        for wrapper in entry_points._wrappers:
            method = partial(wrapper, method)
    return entry_points.enter(name, method, raw, args, kwargs)
