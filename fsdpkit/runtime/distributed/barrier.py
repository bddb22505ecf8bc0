"""A barrier outside the collectives, for what scripts often do on rank 0 alone: saving, logging and sampling.

A gather there would pair up with whatever the other ranks do next, or hang without a word. So before a collective
that the script did not ask for by name, the ranks meet in the process group's store and say what they came for.

Each meeting has a number and one outcome, which the first rank to know it writes: all have come, or they came for
different things, or a rank has stopped waiting. A rank that finds its meeting called off goes on to the next.
"""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Literal

import torch.distributed as dist

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.distributed.failures import refuse_to_wait_for_the_dead

Purpose = Literal[
    "save",
    "evaluate",
    "use a sharded tensor",
    "pickle",
    "read a weight in fp32",
    "read gradients",
    "compare weights",
    "share memory",
]

PATIENCE_SECONDS = 20
_KEYS = "fsdpkit: every rank has to"  # worded for the simulator's report of a hang
_MET, _CALLED_OFF = "met", "called off"
_GIVE_UP_SECONDS = 1800  # torch's own patience with a collective
_POLL_SECONDS = 0.1
_ADVICE = {"save": "save them", "evaluate": "evaluate and generate"}
_ALONE = (
    "fsdpkit is waiting for the other ranks. Each holds a share of the weights, so {} on every rank: not under "
    "`if rank == 0`, `if accelerator.is_main_process` or `@rank_zero_only`. If you do, a rank is slow or was killed."
)

_numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)


def meet_other_ranks() -> None:
    """`wait_for_all_ranks`, for calls that also serve a plain model with no process group."""
    if dist.is_initialized():
        wait_for_all_ranks()


def wait_for_all_ranks(purpose: Purpose = "save", what: str = "") -> None:
    """Complains after 20 seconds, and refuses ranks that came with another `what`."""
    if (outcome := _meet(purpose, what, may_leave=False)) != _MET:
        raise FsdpkitError(
            f"The ranks do different things with the weights: {outcome}. Each holds only a share of them, so every "
            "rank must read and change weights and gradients in the same order, and none under `if rank == 0`."
        )


def all_ranks_come(purpose: Purpose, what: str = "") -> bool:
    """For what a rank can do without the others, or can refuse. Waits for 20 seconds at most."""
    return _meet(purpose, what, may_leave=True) == _MET


def _meet(purpose: Purpose, what: str, may_leave: bool) -> str:
    if dist.group.WORLD is None:
        raise FsdpkitError("The weights are spread over a process group that is gone. Save before destroying it.")
    store, ranks = dist.group.WORLD.get_group_store(), dist.get_world_size()
    prefix = f"{_KEYS} {purpose}"
    while ranks > 1:
        number = next(_numbers[prefix])
        key = f"{prefix}/{number}"
        theirs = store.compare_set(f"{key}/what", "", what).decode() if what else what
        if theirs != what:
            outcome = store.compare_set(key, "", f"one came for {theirs}, and another for {what}").decode()
        elif store.add(f"{key}/count", 1) >= ranks:
            outcome = store.compare_set(key, "", _MET).decode()
            for suffix in ("", "/count", "/what"):  # everybody has left the meeting before
                store.delete_key(f"{prefix}/{number - 1}{suffix}")
        elif _wait(store, key, purpose, may_leave):
            outcome = store.get(key).decode()
        else:
            return store.compare_set(key, "", _CALLED_OFF).decode()
        if outcome != _CALLED_OFF:
            return outcome
    return _MET


def _wait(store: dist.Store, key: str, purpose: Purpose, may_leave: bool) -> bool:
    refuse_to_wait_for_the_dead(store)
    with suppress(RuntimeError):  # the time-out
        store.wait([key], timedelta(seconds=PATIENCE_SECONDS))
        return True
    refuse_to_wait_for_the_dead(store)
    if may_leave:
        return False
    complaint = _ALONE.format(_ADVICE.get(purpose, "read or change them, and their gradients,"))
    logging.getLogger("fsdpkit").warning(complaint)
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    while not store.check([key]):
        refuse_to_wait_for_the_dead(store)
        if time.monotonic() > deadline and store.compare_set(key, "", _CALLED_OFF).decode() == _CALLED_OFF:
            raise FsdpkitError(complaint)
        time.sleep(_POLL_SECONDS)
    return True
