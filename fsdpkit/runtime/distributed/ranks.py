"""Join the other ranks, under any launcher or none, and check that they hold the same model."""

import hashlib
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import CheckpointException
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fsdpkit.errors import FsdpkitError
from fsdpkit.plan.decisions import Plan, SplitPlan
from fsdpkit.runtime import patches
from fsdpkit.runtime.distributed.failures import report_failures

# Where srun and mpirun put the rank, the number of ranks and the rank on this machine.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)
_PER_MACHINE = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")

Result = TypeVar("Result")
AnyPlan = TypeVar("AnyPlan", Plan, SplitPlan)

_meshes: dict[tuple[dist.ProcessGroup, str, int], DeviceMesh] = {}


def launched_as() -> tuple[int, int, int | None]:
    """The rank, the number of ranks and the local rank, as the launcher set them."""
    for rank, ranks, local_rank in _LAUNCHERS:
        if rank in os.environ and ranks in os.environ:
            local = os.environ.get(local_rank)
            return int(os.environ[rank]), int(os.environ[ranks]), None if local is None else int(local)
    return 0, 1, None


def launched_per_machine() -> int | None:
    """How many ranks the launcher started on each machine, if it says."""
    return next((int(value) for name in _PER_MACHINE if (value := os.environ.get(name, "")).isdecimal()), None)


def expected_ranks() -> int:
    return dist.get_world_size() if dist.is_initialized() else launched_as()[1]


def default_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    rank, _, local_rank = launched_as()
    if local_rank is None:
        local_rank = dist.get_rank() if dist.is_initialized() else rank
    # A script that has chosen a GPU other than the first keeps it.
    return torch.device("cuda", torch.cuda.current_device() or local_rank % torch.cuda.device_count())


def backend_for(device: torch.device, cpu_offload: bool) -> str:
    if device.type != "cuda":
        return "gloo"
    return "cpu:gloo,cuda:nccl" if cpu_offload else "nccl"  # offloaded gradients are clipped on the CPU


def join_ranks(device: torch.device, cpu_offload: bool) -> None:
    """Start the process group if the script has not."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        _start_group(backend_for(device, cpu_offload))
    if cpu_offload and "gloo" not in dist.get_backend_config():
        raise FsdpkitError(
            f"cpu_offload=True needs collectives on the CPU, but the process group has {dist.get_backend_config()}. "
            "Start it with init_process_group('cpu:gloo,cuda:nccl'), or leave that to fsdpkit."
        )
    assert dist.group.WORLD is not None
    patches.at_exit(_leave_group)
    if dist.get_world_size() > 1:
        report_failures(dist.group.WORLD.get_group_store(), dist.get_rank())


def mesh_of(device: torch.device, shard_ranks: int) -> DeviceMesh:
    """A collective. Each row of `shard_ranks` neighbours shares one copy of the model."""
    world, ranks = dist.group.WORLD, dist.get_world_size()
    assert world is not None
    if (key := (world, device.type, shard_ranks)) not in _meshes:
        _meshes[key] = (
            DeviceMesh.from_group(world, device.type)
            if shard_ranks == ranks
            else init_device_mesh(device.type, (ranks // shard_ranks, shard_ranks), mesh_dim_names=("copy", "shard"))
        )
    return _meshes[key]


def agree_on_plan(model: nn.Module, plan: AnyPlan) -> AnyPlan:
    """Rank 0's plan, once all ranks are known to hold the same model. Otherwise they would hang."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    layout = repr([(name, tuple(tensor.shape), tensor.requires_grad) for name, tensor in tensors])
    fingerprints = [""] * dist.get_world_size()
    dist.all_gather_object(fingerprints, hashlib.sha256(layout.encode()).hexdigest())
    if others := [rank for rank, fingerprint in enumerate(fingerprints) if fingerprint != fingerprints[0]]:
        raise FsdpkitError(
            f"The model on rank {others[0]} differs from rank 0's in the names, shapes or freezing of its weights. "
            "Build the same model on every rank."
        )
    shared = [plan]
    dist.broadcast_object_list(shared, src=0)
    return shared[0]


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def is_first_rank() -> bool:
    return rank_and_count()[0] == 0


def on_every_rank(action: Callable[[], Result]) -> list[Result]:
    """Each rank's result of `action`. If one fails they all do, so that none is left waiting."""
    if rank_and_count()[1] == 1:
        return [action()]
    result, failure = None, None
    try:
        result = action()
    except (Exception, CheckpointException) as error:
        failure = error
    outcomes: list[Any] = [None] * dist.get_world_size()
    # As text, since not every exception can be pickled.
    text = failure and (str(failure) if isinstance(failure, FsdpkitError) else f"{type(failure).__name__}: {failure}")
    dist.all_gather_object(outcomes, (result, text))
    if failure is not None:
        raise failure
    for rank, (_, text) in enumerate(outcomes):
        if text is not None:
            raise FsdpkitError(f"{text} (on rank {rank})")
    return [result for result, _ in outcomes]


def on_first_rank(action: Callable[[], Result]) -> Result:
    """The other ranks wait for `action`, and share its result or its failure."""
    return on_every_rank(lambda: action() if is_first_rank() else None)[0]  # type: ignore[return-value]


def _start_group(backend: str) -> None:
    rank, ranks, _ = launched_as()
    if ranks == 1:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    elif {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        dist.init_process_group(backend, rank=rank, world_size=ranks)
    else:
        raise FsdpkitError(
            f"This is rank {rank} of {ranks}, but MASTER_ADDR and MASTER_PORT are not set. "
            "Set them to rank 0's host and a free port, or launch with torchrun."
        )


def _leave_group() -> None:
    # Gloo's threads need the interpreter to free their last tensors, and abort the process if it has gone.
    time.sleep(0.1)
    if dist.is_initialized():
        dist.destroy_process_group()
