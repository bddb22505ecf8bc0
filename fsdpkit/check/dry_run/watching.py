"""What the watchers share: reporting, and questions about ranks and optimizers."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from fsdpkit.check.dry_run.reports import Seen
from fsdpkit.simulator.outcome import Site
from fsdpkit.simulator.process import link
from fsdpkit.simulator.process.sites import is_users, user_stack

_reported: set[str] = set()


def here() -> tuple[Site, ...]:
    return user_stack()[::-1]


def outside_modules() -> tuple[Site, ...]:
    """Like `here`, without the lines that are in methods of modules."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_users(frame.f_code.co_filename))
    outside = (frame for frame in frames if not isinstance(frame.f_locals.get("self"), torch.nn.Module))
    return tuple(Site(frame.f_code.co_filename, frame.f_lineno) for frame in outside)


def report(rule: str, message: str, sites: tuple[Site, ...] = (), unless: str = "") -> None:
    """Once for each rule: its later findings follow from the first."""
    if rule not in _reported:
        _reported.add(rule)
        link.tell("observation", Seen(rule, message, sites or here(), unless=unless))


@contextmanager
def guarded() -> Iterator[None]:
    """A watcher that trips over an unusual model must not pass for a crash of the script."""
    try:
        yield
    except Exception as error:
        report("not-followed", f"The dry run could not watch this statement for silent faults: {error!r}.")


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_called_by_the_script() -> bool:
    """For a function that `around` has put in place."""
    return is_users(sys._getframe(3).f_code.co_filename)


def ranks() -> int:
    return torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1


def is_fsdp1_shard(parameter: Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False)


def is_sharded(parameter: Tensor) -> bool:
    return is_fsdp1_shard(parameter) or hasattr(parameter, "placements")


def uses_a_recipe() -> bool:
    return "fsdpkit.runtime.fsdp.apply" in sys.modules
