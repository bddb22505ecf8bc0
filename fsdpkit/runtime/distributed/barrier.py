"""A barrier outside the collectives, for what scripts often do on rank 0 alone: saving, logging and sampling.

A gather there would pair up with whatever the other ranks do next, or hang without a word.
"""

import logging
import time
from contextlib import suppress
from datetime import timedelta
from typing import Literal

import torch.distributed as dist

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.distributed.failures import refuse_to_wait_for_the_dead

Purpose = Literal["save", "evaluate"]

_KEYS = "fsdpkit: every rank has to"  # worded for the simulator's report of a hang
_COMPLAIN_SECONDS = 20
_GIVE_UP_SECONDS = 1800  # torch's own patience with a collective
_POLL_SECONDS = 0.1
_ADVICE = {"save": "save them, or take a norm of them,", "evaluate": "evaluate and generate"}
_ALONE = (
    "fsdpkit is waiting for the other ranks. Each holds a share of the weights, so {} on every rank: not under "
    "`if rank == 0`, `if accelerator.is_main_process` or `@rank_zero_only`. If you do, a rank is slow or was killed."
)


def meet_other_ranks() -> None:
    """`wait_for_all_ranks`, for calls that also serve a plain model with no process group."""
    if dist.is_initialized():
        wait_for_all_ranks()


def wait_for_all_ranks(purpose: Purpose = "save") -> None:
    if dist.group.WORLD is None:
        raise FsdpkitError("The weights are spread over a process group that is gone. Save before destroying it.")
    store, counter = dist.group.WORLD.get_group_store(), f"{_KEYS} {purpose}"
    # Nobody comes again before all have come.
    meeting, earlier = divmod(store.add(counter, 1) - 1, dist.get_world_size())
    complete = f"{counter}/{meeting}"
    if earlier == dist.get_world_size() - 1:
        store.delete_key(f"{counter}/{meeting - 1}")
        store.set(complete, "")
        return
    refuse_to_wait_for_the_dead(store)
    with suppress(RuntimeError):  # the time-out
        store.wait([complete], timedelta(seconds=_COMPLAIN_SECONDS))
        return
    refuse_to_wait_for_the_dead(store)
    logging.getLogger("fsdpkit").warning(complaint := _ALONE.format(_ADVICE[purpose]))
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    while not store.check([complete]):
        refuse_to_wait_for_the_dead(store)
        if time.monotonic() > deadline:
            raise FsdpkitError(complaint)
        time.sleep(_POLL_SECONDS)
