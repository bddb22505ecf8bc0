"""Save and load tensors of virtual GPUs. With shapes only, large weights are neither read nor written."""

import json
import math
import os
import pickle
import struct
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.multiprocessing import reductions

from fsdpkit.simulator.cuda.devices import HOST
from fsdpkit.simulator.cuda.memory import storages
from fsdpkit.simulator.cuda.memory.storages import Record, Values, look_up
from fsdpkit.simulator.cuda.ops import shapes
from fsdpkit.simulator.process.link import SIMULATION, note
from fsdpkit.simulator.process.patching import around, when_imported
from fsdpkit.simulator.process.sites import user_site

_HOLLOW = ".hollow"  # a record with this suffix says that the storage of the same name has no values


class _Archive:
    """torch's zip writer or reader, with a short record in place of each hollow storage."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)

    def write_record(self, name: str, data: Any, nbytes: int) -> None:
        if isinstance(data, UntypedStorage) and data.record.values is Values.HOLLOW:  # type: ignore[attr-defined]
            self._archive.write_record(name + _HOLLOW, b"", 0)
            data, nbytes = b"", 0
        self._archive.write_record(name, data, nbytes)

    def get_storage_from_record(self, name: str, nbytes: int, *rest: Any) -> Any:
        dtype = sys._getframe(1).f_locals["dtype"]  # torch does not pass it on
        is_weights = dtype.is_floating_point and nbytes > shapes.SMALL * dtype.itemsize
        if not (is_weights or self._archive.has_record(name + _HOLLOW)):
            return self._archive.get_storage_from_record(name, nbytes, *rest)
        storage = storages.borrowed_storage(Record(HOST, Values.HOLLOW, user_site(), None), nbytes, None)
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _skip_hollow_storages() -> None:
    around(torch.serialization, "_save")(lambda save, obj, archive, *rest: save(obj, _Archive(archive), *rest))

    @around(torch.serialization, "_load")
    def load(original: Any, archive: Any, *args: Any, **kwargs: Any) -> Any:
        return original(_Archive(archive), *args, **(kwargs | {"overall_storage": None}))


class _SafeFile:
    """safetensors' reader, for any device."""

    def __init__(self, file: Any, device: Any) -> None:
        self._file, self._device = file, device

    def __enter__(self) -> "_SafeFile":
        return self

    def __exit__(self, *error: Any) -> None:
        self._file.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def get_slice(self, name: str) -> "_SafeSlice":
        return _SafeSlice(self._file.get_slice(name), lambda: self._file.get_tensor(name), self._device)

    def get_tensor(self, name: str) -> Tensor:
        return self.get_slice(name).whole().to(self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._file.offset_keys()}


class _SafeSlice:
    def __init__(self, stored: Any, read: Any, device: Any) -> None:
        self._stored, self._read, self._device = stored, read, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stored, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.whole()[index].to(self._device)

    def whole(self) -> Tensor:
        from safetensors.torch import _TYPES

        shape = self._stored.get_shape()
        dtype: Any = _TYPES[self._stored.get_dtype()]
        if SIMULATION.shapes_only and dtype.is_floating_point and math.prod(shape) > shapes.SMALL:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return self._read()


def _safe_open(original: Any, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
    file = original(filename, framework, "cpu", **kwargs)
    return _SafeFile(file, "cpu" if device is None else device) if framework in ("pt", "torch", "pytorch") else file


def _save_with_holes(original: Any, tensors: dict[str, Tensor], filename: Any, metadata: Any = None) -> None:
    """A safetensors file whose hollow tensors are holes, which take no disk."""
    from safetensors.torch import _TYPES, save

    if not any(look_up(tensor).values is Values.HOLLOW for tensor in tensors.values()):
        return original(tensors, filename, metadata)
    names = {dtype: name for name, dtype in _TYPES.items()}
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    ordered, end = sorted(tensors.items(), key=lambda item: -item[1].element_size()), 0
    for name, tensor in ordered:
        header[name] = {
            "dtype": names[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [end, end := end + tensor.nbytes],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, tensor in ordered:
            if look_up(tensor).values is Values.HOLLOW or not tensor.nbytes:
                file.seek(tensor.nbytes, os.SEEK_CUR)
            else:
                file.write(save({name: tensor})[-tensor.nbytes :])
        file.truncate()
    return None


def _reduce_tensor(tensor: Tensor) -> Any:
    """Another process gets a copy of a tensor on a virtual GPU, where CUDA would share it."""
    if not tensor.is_cuda:
        return reductions.reduce_tensor(tensor)
    return pickle.loads, (pickle.dumps(tensor),)


def _save_from_the_first_rank(original: Any, state_dict: Any, storage_writer: Any, **kwargs: Any) -> Any:
    """A distributed checkpoint would lack the shards of the ranks that have no process."""

    def whole(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: whole(part) for key, part in value.items()}
        is_sharded = isinstance(value, Tensor) and type(value) not in (Tensor, nn.Parameter)
        return torch.zeros(value.size(), dtype=value.dtype, device="cpu") if is_sharded else value

    if kwargs.get("no_dist"):
        return original(state_dict, storage_writer, **kwargs)
    note("Most ranks have no process, so this checkpoint holds zeros for sharded tensors")
    metadata = [None]
    if not torch.distributed.get_rank():
        metadata = [original(whole(state_dict), storage_writer, **kwargs | {"no_dist": True, "process_group": None})]
    torch.distributed.broadcast_object_list(metadata, group=kwargs.get("process_group"), group_src=0)
    return metadata[0]


def install() -> None:
    for kind in (Tensor, nn.Parameter):
        ForkingPickler.register(kind, _reduce_tensor)
    when_imported("safetensors", lambda safetensors: around(safetensors, "safe_open")(_safe_open))
    if SIMULATION.running_ranks < SIMULATION.cluster.ranks:
        when_imported(
            "torch.distributed.checkpoint.state_dict_saver",
            lambda saver: around(saver, "_save_state_dict")(_save_from_the_first_rank),
        )
    if SIMULATION.shapes_only:
        _skip_hollow_storages()
        when_imported("safetensors.torch", lambda module: around(module, "save_file")(_save_with_holes))
