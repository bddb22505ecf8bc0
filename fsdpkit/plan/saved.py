"""A plan as a file: the options that fix every decision, and the model and GPUs that they were chosen for."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fsdpkit.errors import FsdpkitError

VERSION = 1
_MOST_BYTES = 2**24
_REMEDY = "Make a new one with `fsdpkit plan --save`."


@dataclass(frozen=True)
class Fingerprint:
    name: str  # of the model's class
    parameters: int
    tensors: int
    digest: str  # of the weights' names, shapes and freezing

    def __str__(self) -> str:
        return f"{self.name} with {self.parameters:,} parameters in {self.tensors:,} tensors"


@dataclass(frozen=True)
class Hardware:
    ranks: int
    gpus_per_rank: int
    gpu_bytes: int  # of the smallest


@dataclass(frozen=True)
class SavedPlan:
    options: dict[str, Any]  # a recipe's
    model: Fingerprint
    hardware: Hardware

    def to_json(self) -> str:
        return json.dumps({"fsdpkit_plan": VERSION, **asdict(self)}, indent=2) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        try:
            Path(path).expanduser().write_text(self.to_json(), encoding="utf-8")
        except OSError as error:
            raise FsdpkitError(f"Cannot write the plan to {path}: {error.strerror}.") from None


def read_plan(path: str | os.PathLike[str]) -> SavedPlan:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES // 2**20} MiB")
        return plan_from_json(content)
    except OSError as error:
        raise FsdpkitError(f"Cannot read the plan {path}: {error.strerror}. {_REMEDY}") from None
    except json.JSONDecodeError as error:
        raise FsdpkitError(
            f"The plan {path} is not valid JSON: {error}. JSON has no comments or trailing commas."
        ) from None
    except (ValueError, RecursionError) as error:
        raise FsdpkitError(f"Cannot read the plan {path}: {error}") from None


def plan_from_json(content: str | bytes) -> SavedPlan:
    stored = json.loads(content, object_pairs_hook=_without_repeats)
    version = stored.get("fsdpkit_plan") if isinstance(stored, dict) else None
    if type(version) is not int:
        raise FsdpkitError(f'it lacks "fsdpkit_plan" with a whole number, its version. {_REMEDY}')
    if version > VERSION:
        raise FsdpkitError(f"it has version {version}, and this fsdpkit reads up to {VERSION}. Upgrade fsdpkit.")
    options = _section(stored, "options")
    return SavedPlan(options, _record(Fingerprint, stored, "model"), _record(Hardware, stored, "hardware"))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for name, value in pairs:
        if section.setdefault(name, value) != value:
            raise FsdpkitError(f"{name!r} is given twice, with different values. Keep one.")
    return section


def _section(stored: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(stored.get(name), dict):
        raise FsdpkitError(f"it lacks the section {name!r}. {_REMEDY}")
    return stored[name]


def _record(kind: Any, stored: dict[str, Any], name: str) -> Any:
    section = _section(stored, name)
    for field, wanted in kind.__annotations__.items():
        if type(section.get(field)) is not wanted:
            raise FsdpkitError(f"{name}.{field} must be {'a whole number' if wanted is int else 'text'}. {_REMEDY}")
    return kind(**{field: section[field] for field in kind.__annotations__})
