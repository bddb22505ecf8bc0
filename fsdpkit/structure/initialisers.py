"""Find the methods with which a model initialises its weights."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import nn

from fsdpkit.errors import FsdpkitError
from fsdpkit.structure.paths import lineage

INITIALISER_NAMES = ("reset_parameters", "_reset_parameters", "init_weights", "_init_weights", "initialize_weights")
FILLS = {name for name in vars(nn.init) if name.endswith("_") and not name.startswith("_")} | {"zero_", "fill_"}
_LIBRARIES = ("torch", "transformers", "peft", "lightning", "pytorch_lightning")


def is_hugging_face(module: nn.Module) -> bool:
    return hasattr(type(module), "config_class") and hasattr(type(module), "_init_weights")


def own_initialisers(module: nn.Module) -> list[Callable[[], object]]:
    """Those that take no argument, like `reset_parameters`."""
    return (
        [] if is_hugging_face(module) else [getattr(module, name) for name in _methods(_class_of(module), arguments=0)]
    )


def per_module_initialiser(module: nn.Module) -> Callable[[nn.Module], object] | None:
    """One that is called for every module below, as in `self.apply(self._init_weights)`."""
    if is_hugging_face(module):
        return module._init_weights  # type: ignore[return-value]
    mentioned = _mentioned_by_constructor(_class_of(module))
    names = [name for name in _methods(_class_of(module), arguments=1) if {name, "apply"} <= mentioned]
    return getattr(module, names[0]) if names else None


def initialises_in_constructor(module: nn.Module) -> bool:
    """Whether `__init__` seems to set weights in a way that cannot be run again."""
    if not set(_methods(_class_of(module), arguments=0)) <= _inherited_from_torch(type(module)):
        return False
    mentioned = _mentioned_by_constructor(_class_of(module))
    return bool(mentioned & FILLS) or ("apply" in mentioned and per_module_initialiser(module) is None)


def adapter_initialiser(model: nn.Module, name: str) -> Callable[[], bool]:
    """Redraws the weight `name` if it is a PEFT adapter's, and says so. A Linear's default is wrong for those."""
    for path in lineage(name):
        kind, _, rest = name.removeprefix(f"{path}.").partition(".")
        layer: Any = model.get_submodule(path) if path != name else None
        if kind in getattr(type(layer), "adapter_layer_names", ()):
            adapter = rest.partition(".")[0]
            configs = (vars(module).get("peft_config", {}) for module in model.modules())
            scheme = getattr(next((c[adapter] for c in configs if adapter in c), None), "init_lora_weights", None)
            if not kind.startswith(("lora_A", "lora_B", "lora_embedding")) or scheme not in (True, False, "gaussian"):
                raise FsdpkitError(
                    f"`{name}` is on the meta device, where only LoRA's default and gaussian adapters can be "
                    "initialised. Build the model on the CPU, or call fsdpkit.load(path, model) before the recipe."
                )
            return lambda: layer.reset_lora_parameters(adapter, scheme) or True
    return lambda: False


def own_bases(cls: type) -> list[type]:
    """The class and its bases, but for those of the libraries whose ways of initialising are known."""
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in _LIBRARIES]


def _class_of(module: nn.Module) -> Any:
    return type(module)  # which a type checker does not take for hashable


def _inherited_from_torch(cls: type) -> set[str]:
    return {
        name for name in INITIALISER_NAMES if getattr(getattr(cls, name, None), "__module__", "").startswith("torch.")
    }


@cache
def _methods(cls: type, arguments: int) -> tuple[str, ...]:
    def required(function: Any) -> int:
        parameters = inspect.signature(function).parameters.values()
        count = sum(p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)
        return count - inspect.isfunction(inspect.getattr_static(cls, function.__name__, None))  # less `self`

    return tuple(
        name
        for name in INITIALISER_NAMES
        if callable(method := getattr(cls, name, None)) and required(method) == arguments
    )


@cache
def _mentioned_by_constructor(cls: type) -> frozenset[str]:
    """The names in the user's `__init__` methods and in the methods that those call, initialisers aside."""
    bases = own_bases(cls)
    names, unread = {"__init__"}, ["__init__"]
    while unread:
        name = unread.pop()
        for function in (vars(base).get(name) for base in bases):
            if inspect.isfunction(function) and name not in INITIALISER_NAMES:
                found = set(inspect.unwrap(function).__code__.co_names) - names
                names |= found
                unread += found
    return frozenset(names)
