"""Share out a machine's GPUs among the ranks on it."""

import os
import socket

import torch
import torch.distributed as dist

from fsdpkit.runtime.distributed.ranks import join_ranks, launched_per_machine, on_every_rank


def claim_devices(home: torch.device) -> tuple[torch.device, ...]:
    """A collective. This rank's GPU, which scripts put their batches on, and its share of those that no rank has."""
    join_ranks(home, cpu_offload=False)
    if home.type != "cuda":
        return (home,)
    machine = (socket.gethostname(), os.environ.get("GROUP_RANK"), os.environ.get("CUDA_VISIBLE_DEVICES"))
    everyone = on_every_rank(lambda: (machine, home.index))
    homes = {rank: index for rank, (theirs, index) in enumerate(everyone) if theirs == machine}
    ranks = min(len(homes), launched_per_machine() or len(homes))
    free = [index for index in range(torch.cuda.device_count()) if index not in homes.values()]
    more = max(torch.cuda.device_count() // ranks - 1, 0)
    start = more * (list(homes).index(dist.get_rank()) % ranks)
    return (home, *(torch.device("cuda", index) for index in free[start : start + more]))
