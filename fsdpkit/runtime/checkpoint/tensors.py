"""Write and read a flat dict of sharded and plain tensors with torch.distributed.checkpoint."""

import copy
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor

from fsdpkit.runtime import patches
from fsdpkit.runtime.checkpoint.folder import Measures, measure
from fsdpkit.runtime.distributed.ranks import is_first_rank, on_every_rank, on_first_rank, rank_and_count
from fsdpkit.runtime.fsdp.shards import as_stock

_AS_GIVEN: dict[str, Any] = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
_MEASURES = MetadataIndex("fsdpkit/measures")
_SINGLE_PROCESS = "torch.distributed is disabled"


class Writer(dcp.FileSystemWriter):
    """Torch's writer, which also takes checksums and completes the save.

    Each rank measures its own files, and the figures reach rank 0 among the results of its writes. So a whole save
    runs inside torch's two rounds of collectives, in the background too, and torch tells every rank of a failure.
    """

    def __init__(self, folder: Path, complete: Callable[[Measures], None]) -> None:
        super().__init__(folder)
        self._folder, self._rank, self._complete = folder, rank_and_count()[0], complete

    def storage_meta(self) -> None:
        """Torch would pickle the folder's path, which not every Python can read back."""

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """`snapshot` has made the copy. With no copying ahead, the background thread leaves CUDA alone."""
        self.per_thread_copy_ahead = 0
        return state_dict

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        results = super().write_data(plan, planner).wait()
        files = [*self._folder.glob(f"__{self._rank}_*"), *self._folder.glob(f"*-{self._rank}.pt")]
        future: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        future.set_result([*results, WriteResult(_MEASURES, 0, {file.name: measure(file) for file in files})])
        return future

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        super().finish(metadata, [own[:-1] for own in results])
        self._complete({name: figures for own in results for name, figures in own[-1].storage_data.items()})


def write_tensors(writer: Writer, state: dict[str, Any]) -> None:
    """A collective. Each rank writes its shares, and one rank writes each plain tensor."""
    state = {key: _as_torch_takes_it(value) for key, value in state.items()}
    with _without_single_process_warning():
        dcp.save(state, storage_writer=writer, planner=dcp.DefaultSavePlanner(**_AS_GIVEN))


def snapshot(state: dict[str, Any]) -> dict[str, Any]:
    """A collective. A copy in RAM that training cannot change, of this rank's shares and on rank 0 of the rest.

    Torch's own staging copies each share twice, and a replicated model once for every rank.
    """
    on_rank_0 = on_first_rank(lambda: {key for key, value in state.items() if not isinstance(value, DTensor)})
    copies: dict[str, Any] = {}

    def copy_values() -> None:
        for key in state.keys() if is_first_rank() else [key for key in state if key not in on_rank_0]:
            value = _as_torch_takes_it(state[key])
            copies[key] = value.to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)

    on_every_rank(copy_values)
    return copies


def start_writing_tensors(writer: Writer, copies: dict[str, Any], group: dist.ProcessGroup | None) -> Future[Any]:
    """A collective. Write a `snapshot` in torch's background thread, whose collectives go through `group`."""
    if group is None:  # the thread warns once this call has returned, so the filter has to stay
        patches.ignore_checkpoint_warning(_SINGLE_PROCESS)
    planner = dcp.DefaultSavePlanner(**_AS_GIVEN)
    future = dcp.async_save(copies, storage_writer=writer, planner=planner, process_group=group, no_dist=group is None)
    assert isinstance(future, Future)
    return future


def _as_torch_takes_it(value: Any) -> Any:
    """Every value that goes to torch.distributed.checkpoint passes through here. A tensor keeps its memory."""
    return as_stock(value).detach() if isinstance(value, torch.Tensor) else value


def read_tensors(folder: Path, state: dict[str, Any]) -> None:
    """Fill the tensors of `state` in place, and replace its other values. No collective."""
    given = {key: _as_torch_takes_it(value) for key, value in state.items()}
    with _without_single_process_warning():
        dcp.load(given, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**_AS_GIVEN), no_dist=True)
    state |= {key: value for key, value in given.items() if not torch.is_tensor(state[key])}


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
        warnings.filterwarnings("ignore", _SINGLE_PROCESS)
        yield
