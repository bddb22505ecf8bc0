"""Save a training run and resume it. Call these on every rank."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.optim import Optimizer

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.checkpoint import background
from fsdpkit.runtime.checkpoint.drafts import (
    Draft,
    could_not_write,
    is_visible,
    local_path,
    open_on_first_rank,
    read_one_save,
    reporting_failure,
)
from fsdpkit.runtime.checkpoint.folder import (
    FORMAT_VERSION,
    MANIFEST,
    UNNUMBERED,
    Manifest,
    Measures,
    arrange_save,
    open_checkpoint,
)
from fsdpkit.runtime.checkpoint.models import Filling, match, plain_state, shapes_of, unwrap
from fsdpkit.runtime.checkpoint.optimizers import Groups, flatten_optimizer, name_weights, read_groups, read_optimizer
from fsdpkit.runtime.checkpoint.pretrained import SIDE_FILES, files_to_keep, hugging_face_config, write_side_files
from fsdpkit.runtime.checkpoint.rank_state import read_objects, restore_random_state, write_rank_state
from fsdpkit.runtime.checkpoint.safetensors_input import filling_from_safetensors, holds_safetensors
from fsdpkit.runtime.checkpoint.tensors import (
    Writer,
    list_tensors,
    read_tensors,
    snapshot,
    start_writing_tensors,
    under,
    write_tensors,
)
from fsdpkit.runtime.common.announcements import announce
from fsdpkit.runtime.distributed.barrier import meet_other_ranks
from fsdpkit.runtime.distributed.ranks import on_every_rank, rank_and_count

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


@dataclass(frozen=True)
class _Begun:
    """A save that lacks only its tensors."""

    state: dict[str, Any]
    writer: Writer
    draft: Draft | None  # on rank 0

    def close(self) -> None:
        if self.draft:
            self.draft.close()


def save(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, **more: Any) -> None:
    """Write a folder that resumes under any layout. An earlier save there is replaced only once this one is whole.

    `more` takes further models and optimizers, anything with a `state_dict()`, and plain values:
    `scheduler=scheduler, scaler=scaler, ema=ema, step=1000`. The random state is always saved.
    If another job is saving to the same folder, this waits for it.
    """
    with _beginning(local_path(path), _sort(model, optimizer, more)) as begun:
        write_tensors(begun.writer, begun.state)


def save_async(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None, **more: Any
) -> Future[None]:
    """As `save`, but return once the state is copied into RAM, and write the files while training goes on.

    The future's `result()` waits for the save, and raises its failure. A failure that no rank has asked for is
    raised by the next `save`, `save_async` or `load`, which all wait for this one. If there is none, it fails the
    process as that exits.
    """
    folder = local_path(path)
    with _beginning(folder, _sort(model, optimizer, more)) as begun:
        writing = start_writing_tensors(begun.writer, snapshot(begun.state), background.group())
        if begun.draft:
            begun.draft.lock.thread = None  # this thread must now wait for the lock as any other
        return background.follow(writing, begun.close, partial(could_not_write, folder))


@contextmanager
def _beginning(folder: Path, parts: _Parts) -> Iterator[_Begun]:
    """A collective. Lock the folder and write the small files. The writer publishes the draft once it has the rest."""
    meet_other_ranks()
    background.wait_for_earlier_save()
    state: dict[str, Any] = {}
    side_files: dict[str, bytes] = {}
    for label, module in parts.models.items():
        own = plain_state(module)
        state |= {f"{label}/{name}": value for name, value in own.items()}
        side_files |= {f"{SIDE_FILES}/{label}/{name}": text for name, text in files_to_keep(module, own).items()}
    for label, each in parts.optimizers.items():
        state |= flatten_optimizer(label, each, name_weights(each, parts.models))
    objects = {label: part.state_dict() for label, part in parts.stateful.items()} | parts.values
    configs = {label: config for label, module in parts.models.items() if (config := hugging_face_config(module))}
    manifest = Manifest(FORMAT_VERSION, UNNUMBERED, rank_and_count()[1], parts.kinds, configs, {})

    def write_small_files() -> None:
        if not is_visible(place):
            raise FsdpkitError(
                f"Rank {rank_and_count()[0]} does not see it. Save to a file system that all ranks share."
            )
        (place / UNNUMBERED).mkdir(exist_ok=True)
        write_rank_state(place / UNNUMBERED, objects, parts.models["model"])
        write_side_files(place / UNNUMBERED, side_files if draft else {})

    def complete(files: Measures) -> None:
        assert draft
        draft.publish_folder(partial(arrange_save, replace(manifest, files=files)))
        draft.close()

    with reporting_failure(folder):
        place, draft = open_on_first_rank(folder)
        begun = _Begun(state, Writer(place / UNNUMBERED, complete), draft)
        try:
            on_every_rank(write_small_files)
            yield begun
        except (OSError, CheckpointException, FsdpkitError):  # which every rank has been told of
            begun.close()
            on_every_rank(lambda: None)  # so that none goes on while the draft is still there
            raise
        except BaseException:
            begun.close()
            raise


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
    parts, source = _sort(model, optimizer, more), local_path(path).resolve()
    if label := next((label for label, value in parts.values.items() if value is not None), None):
        raise FsdpkitError(f"{label}= has no load_state_dict(). Take it from the result: fsdpkit.load(...)[{label!r}].")
    meet_other_ranks()
    background.wait_for_earlier_save()
    return read_one_save(source, partial(_load, source, replace(parts, values={}), strict))


def _load(source: Path, parts: _Parts, strict: bool) -> dict[str, Any]:
    if all(on_every_rank(lambda: not (source / MANIFEST).exists() and holds_safetensors(source))):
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
    weights = {label: name_weights(optimizer, parts.models) for label, optimizer in parts.optimizers.items()}
    objects: dict[str, Any] = {}
    groups: dict[str, Groups] = {}
    fillings: list[Filling] = []

    def prepare() -> None:
        saved = dict(shapes_of(list_tensors(data)))
        objects.update(read_objects(data, manifest))
        for label, model in parts.models.items():
            keys = {name: f"{label}/{k}" for name, k in match(model, under(f"{label}/", saved), folder, strict).items()}
            fillings.append(Filling(model, partial(read_tensors, data), keys))
        groups.update({name: read_groups(data, name, each, weights[name]) for name, each in parts.optimizers.items()})

    def restore() -> None:
        for label, part in parts.stateful.items():  # first, since these may yet refuse their state
            part.load_state_dict(objects[label])
        for filling in fillings:
            filling.carry_out()
        for label, optimizer in parts.optimizers.items():
            read_optimizer(data, label, optimizer, weights[label], groups[label])

    on_every_rank(prepare)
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
        elif part is not None or label in more:
            parts.values[label] = part
    return parts


def _inside(part: Any, attribute: str) -> Any:
    """What Lightning, Fabric or Accelerate has wrapped."""
    while hasattr(part, attribute) and any(base.__name__ in _WRAPPERS for base in type(part).__mro__):
        part = getattr(part, attribute)
    return part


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
