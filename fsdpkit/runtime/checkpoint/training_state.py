"""Save a training run and resume it. Call these on every rank."""

import os
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.checkpoint.folder import MANIFEST, Manifest, open_checkpoint, write_checkpoint
from fsdpkit.runtime.checkpoint.models import Filling, hugging_face_config, match, plain_state, shapes_of, unwrap
from fsdpkit.runtime.checkpoint.optimizers import flatten_optimizer, name_weights, read_groups, read_optimizer
from fsdpkit.runtime.checkpoint.rank_state import read_objects, restore_random_state, write_rank_state
from fsdpkit.runtime.checkpoint.safetensors_input import filling_from_safetensors, holds_safetensors
from fsdpkit.runtime.checkpoint.tensors import list_tensors, read_tensors, under, write_tensors
from fsdpkit.runtime.common.announcements import announce
from fsdpkit.runtime.distributed.barrier import meet_other_ranks
from fsdpkit.runtime.distributed.ranks import on_every_rank

MODULE, _VALUE = "module", "value"
_WRAPPERS = {"AcceleratedOptimizer", "AcceleratedScheduler", "LightningOptimizer", "_FabricOptimizer"}


@dataclass(frozen=True)
class _Parts:
    """The arguments of `save` or `load`, by keyword, sorted by how they are stored."""

    models: dict[str, nn.Module] = field(default_factory=dict)
    optimizers: dict[str, Optimizer] = field(default_factory=dict)
    stateful: dict[str, Any] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    @property
    def kinds(self) -> dict[str, str]:
        classes = {label: type(part).__name__ for label, part in (self.optimizers | self.stateful).items()}
        return dict.fromkeys(self.models, MODULE) | classes | dict.fromkeys(self.values, _VALUE)


def save(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, **more: Any) -> None:
    """Write a folder that resumes under any layout. An earlier save there is replaced only once this one is whole.

    `more` takes further models and optimizers, anything with a `state_dict()`, and plain values:
    `scheduler=scheduler, scaler=scaler, ema=ema, step=1000`. The random state is always saved.
    """
    parts = _sort(model, optimizer, more)
    meet_other_ranks()
    state: dict[str, Any] = {}
    for label, module in parts.models.items():
        state |= {f"{label}/{name}": value for name, value in plain_state(module).items()}
    for label, each in parts.optimizers.items():
        state |= flatten_optimizer(label, each, name_weights(each, parts.models))
    objects = {label: part.state_dict() for label, part in parts.stateful.items()} | parts.values

    def write(data: Path) -> None:
        on_every_rank(lambda: write_rank_state(data, objects, model))
        write_tensors(data, state)

    configs = {label: config for label, module in parts.models.items() if (config := hugging_face_config(module))}
    write_checkpoint(_absolute(path), write, parts.kinds, configs)


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    strict: bool = True,
    **more: Any,
) -> dict[str, Any]:
    """Restore what is passed from a checkpoint, and return its plain values. Or load weights from safetensors.

    With an optimizer, the random state is restored too. Weights on the meta device are read when a recipe
    is applied. Loading a checkpoint unpickles it: trust it as you would code.
    """
    parts, source = _sort(model, optimizer, more), _absolute(path)
    if parts.values:
        label = next(iter(parts.values))
        raise FsdpkitError(f"{label}= has no load_state_dict(). Take it from the result: fsdpkit.load(...)[{label!r}].")
    meet_other_ranks()
    if not (source / MANIFEST).exists() and holds_safetensors(source):
        if others := [label for label in parts.kinds if label != "model"]:
            raise FsdpkitError(f"{source} holds weights only. Load it without {others[0]}=.")
        fillings: list[Filling] = []
        on_every_rank(lambda: fillings.append(filling_from_safetensors(source, parts.models["model"], strict)))
        on_every_rank(fillings[0].carry_out)
        return {}
    return _resume(source, parts, strict)


def _resume(folder: Path, parts: _Parts, strict: bool) -> dict[str, Any]:
    manifest = open_checkpoint(folder)
    _refuse_other_parts(folder, manifest, parts)
    data = folder / manifest.save
    saved, objects = shapes_of(list_tensors(data)), read_objects(data, manifest)
    fillings = []
    for label, model in parts.models.items():
        keys = match(model, under(f"{label}/", dict(saved)), folder, strict)
        fillings.append(Filling(model, partial(read_tensors, data), {name: f"{label}/{k}" for name, k in keys.items()}))
    weights = {label: name_weights(optimizer, parts.models) for label, optimizer in parts.optimizers.items()}
    groups = {label: read_groups(data, label, each, weights[label]) for label, each in parts.optimizers.items()}

    def restore() -> None:
        for label, part in parts.stateful.items():  # first, since these may yet refuse their state
            part.load_state_dict(objects[label])
        for filling in fillings:
            filling.carry_out()
        for label, optimizer in parts.optimizers.items():
            read_optimizer(data, label, optimizer, weights[label], groups[label])

    on_every_rank(restore)
    if parts.optimizers:
        restore_random_state(data, manifest, parts.models["model"])
        if left := [label for label, kind in manifest.parts.items() if kind != _VALUE and label not in parts.kinds]:
            announce(f"fsdpkit: {folder} also holds {', '.join(left)}, which load() was not given to restore.")
    return {label: objects[label] for label, kind in manifest.parts.items() if kind == _VALUE}


def _sort(model: nn.Module, optimizer: Optimizer | None, more: dict[str, Any]) -> _Parts:
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise FsdpkitError(f"Expected one optimizer, not {optimizer!r:.80}. Pass further things by keyword.")
    parts = _Parts({"model": unwrap(model)})
    for label, part in ({"optimizer": optimizer} | more).items():
        if isinstance(part, nn.Module):
            parts.models[label] = unwrap(part)
        elif hasattr(part, "param_groups"):
            parts.optimizers[label] = _inside(part, "optimizer")
        elif hasattr(part, "load_state_dict"):
            parts.stateful[label] = _inside(part, "scheduler")
        elif part is not None:
            parts.values[label] = part
    return parts


def _inside(part: Any, attribute: str) -> Any:
    """What Lightning, Fabric or Accelerate has wrapped."""
    while hasattr(part, attribute) and any(base.__name__ in _WRAPPERS for base in type(part).__mro__):
        part = getattr(part, attribute)
    return part


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser().resolve()


def _refuse_other_parts(folder: Path, manifest: Manifest, parts: _Parts) -> None:
    for label, kind in parts.kinds.items():
        if label not in manifest.parts:
            raise FsdpkitError(
                f"{folder} was saved without {label}=; it holds {', '.join(manifest.parts)}. Load it without that."
            )
        if manifest.parts[label] != kind:
            raise FsdpkitError(
                f"The {label} in {folder} is of the kind {manifest.parts[label]}, and this one of {kind}. "
                "Build it as it was, or load without it."
            )
