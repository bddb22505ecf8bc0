"""What each rank has for itself: its random generators, and small objects such as a scheduler or a data loader."""

import hashlib
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.checkpoint.folder import Manifest
from fsdpkit.runtime.common.announcements import announce
from fsdpkit.runtime.common.nested import find_tensors, map_tensors
from fsdpkit.runtime.distributed.ranks import on_every_rank, rank_and_count


def write_rank_state(data: Path, objects: dict[str, Any], model: nn.Module) -> None:
    for label, state in objects.items():
        if any(isinstance(tensor, DTensor) for tensor in find_tensors(state)):
            raise FsdpkitError(f"{label}= holds sharded tensors. Keep them in a module, such as copy.deepcopy(model).")
    name, keys, *position = np.random.get_state()
    generators = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *position),  # arrays do not unpickle under every NumPy
        "torch": torch.get_rng_state(),
        "cuda": [torch.cuda.get_rng_state(gpu) for gpu in _gpus(model)],
    }
    for kind, state in {"objects": map_tensors(torch.Tensor.cpu, objects), "random": generators}.items():
        with (data / _file_name(kind, rank_and_count()[0])).open("wb") as stream:
            try:
                torch.save(state, stream)
            except Exception as error:
                raise FsdpkitError(f"Writing {', '.join(state)} failed. {type(error).__name__}: {error}") from error


def read_objects(data: Path, manifest: Manifest) -> dict[str, Any]:
    """This rank's own on as many ranks as saved, and otherwise rank 0's."""
    rank, ranks = rank_and_count()
    if ranks != manifest.ranks:
        rank = 0
        if len({manifest.files[_file_name("objects", other)][1] for other in range(manifest.ranks)}) > 1:
            announce(f"fsdpkit: the {manifest.ranks} ranks saved different objects, and all {ranks} take rank 0's.")
    return torch.load(data / _file_name("objects", rank), weights_only=False)


def restore_random_state(data: Path, manifest: Manifest, model: nn.Module) -> None:
    """A collective. A rank that is new follows rank 0 if the script seeded the two alike, and else keeps its own."""
    seeds = on_every_rank(lambda: hashlib.sha256(bytes(torch.get_rng_state().tolist())).digest())
    rank, _ = rank_and_count()
    keeps_its_own = rank >= manifest.ranks and seeds[rank] != seeds[0]
    file = data / _file_name("random", rank if rank < manifest.ranks else 0)
    on_every_rank(lambda: None if keeps_its_own else _set_generators(torch.load(file), model))


def _set_generators(generators: dict[str, Any], model: nn.Module) -> None:
    random.setstate(generators["python"])
    np.random.set_state(generators["numpy"])
    torch.set_rng_state(generators["torch"])
    for gpu, state in zip(_gpus(model), generators["cuda"], strict=False):
        torch.cuda.set_rng_state(state, gpu)


def _file_name(kind: str, rank: int) -> str:
    return f"{kind}-{rank}.pt"


def _gpus(model: nn.Module) -> list[int]:
    """Those that this rank computes on. Asking any other for its state would take memory there."""
    gpus = sorted({parameter.device.index for parameter in model.parameters() if parameter.is_cuda})
    return gpus or ([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])
