"""A model's state under the plain model's names, whatever wraps it, and the filling of that state from a file."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.announcements import announce
from fsdpkit.runtime.common.deferred_reads import Reader, defer_read
from fsdpkit.runtime.fsdp.state_dicts import settled_state_dict
from fsdpkit.structure.paths import summarise

Shapes = Mapping[str, tuple[int, ...] | None]  # None for a module's extra state


@dataclass(frozen=True)
class Filling:
    """A load that has been checked, and not yet done."""

    model: nn.Module
    read: Reader
    keys: dict[str, str]  # from a name in the model's state dict to its key in the file

    def carry_out(self) -> None:
        state = self.model.state_dict()
        now = {name: key for name, key in self.keys.items() if not getattr(state[name], "is_meta", False)}
        values = {key: state[name] for name, key in now.items()}
        self.read(values)
        # Tensors were filled in place. This is for extra state and for the model's own hooks.
        self.model.load_state_dict({name: values[key] for name, key in now.items()}, strict=False)
        for name in self.keys.keys() - now.keys():
            defer_read(self.model, name, self.read, self.keys[name])


def unwrap(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise FsdpkitError(f"Expected a torch.nn.Module, not {model!r:.80}. Check the order of the arguments.")
    is_fabrics = type(model).__module__.endswith("fabric.wrappers")
    if is_fabrics or isinstance(model, DistributedDataParallel | DataParallel):
        return unwrap(model.module)  # type: ignore[arg-type]
    compiled = dict(model.named_children()).get(torch_private.COMPILED_CHILD)
    return model if compiled is None else unwrap(compiled)


def plain_name(name: str) -> str:
    return name.replace(f"{torch_private.COMPILED_CHILD}.", "")


def plain_state(model: nn.Module) -> dict[str, Any]:
    """A collective. The state to save, still sharded."""
    state = {plain_name(name): value for name, value in settled_state_dict(model).items()}
    if empty := [name for name, value in state.items() if getattr(value, "is_meta", False)]:
        raise FsdpkitError(f"`{empty[0]}` is on the meta device and has no values to save. Apply a recipe first.")
    return state


def shapes_of(state: Mapping[str, Any]) -> Shapes:
    return {name: tuple(value.shape) if isinstance(value, torch.Tensor) else None for name, value in state.items()}


def match(model: nn.Module, saved: Shapes, path: Path, strict: bool) -> dict[str, str]:
    """For each name in the model's state dict, the name in `saved` that fills it. Tied weights need only one."""
    state = model.state_dict(keep_vars=True)
    wanted = shapes_of(state)
    own = {name: plain_name(name) for name in state if plain_name(name) in saved}
    by_tensor = {id(state[name]): key for name, key in own.items() if wanted[name] is not None}
    keys = {name: by_tensor[id(value)] for name, value in state.items() if id(value) in by_tensor} | own

    def refuse(key: str, there: object, here: object, remedy: str) -> None:
        raise FsdpkitError(
            f"{path} is for another model: `{key}` is {there} there and {here} here. "
            f"Build the model as it was when saved{remedy}."
        )

    for name, key in keys.items():
        if saved[key] != wanted[name]:
            refuse(key, saved[key], wanted[name], "")
        if (tied := by_tensor.get(id(state[name]))) is not None:
            keys[name] = tied
    missing = [name for name in state if name not in keys]
    used = set(own.values())
    unused = [key for key in saved if key not in used]
    remedy = ", or pass strict=False to load the weights that both have" if keys else ""
    if missing and (strict or not keys):
        refuse(plain_name(missing[0]), "absent", wanted[missing[0]], remedy)
    if unused and strict:
        refuse(unused[0], saved[unused[0]], "absent", remedy)
    for title, names in {"has no values for": missing, "also holds, unused,": unused}.items():
        if names:
            announce(f"fsdpkit: {path} {title} {summarise(names)}.")
    return keys
