"""Write and read a flat dict of sharded and plain tensors with torch.distributed.checkpoint."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

_AS_GIVEN: dict[str, Any] = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """Torch would pickle the folder's path, which not every Python can read back."""


def write_tensors(folder: Path, state: dict[str, Any]) -> None:
    """A collective. Each rank writes its shares, and one rank writes each plain tensor."""
    with _without_single_process_warning():
        dcp.save(state, storage_writer=_Writer(folder), planner=dcp.DefaultSavePlanner(**_AS_GIVEN))


def read_tensors(folder: Path, state: dict[str, Any]) -> None:
    """Fill the tensors of `state` in place, and replace its other values. No collective."""
    with _without_single_process_warning():
        dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**_AS_GIVEN), no_dist=True)


def list_tensors(folder: Path) -> dict[str, torch.Tensor | None]:
    """A meta tensor of the shape and dtype of each entry, or None for one that is no tensor."""
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    return {
        key: torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        if isinstance(entry, TensorStorageMetadata)
        else None
        for key, entry in entries.items()
    }


def under(prefix: str, state: dict[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


@contextmanager
def _without_single_process_warning() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        yield
