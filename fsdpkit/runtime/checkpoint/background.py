"""The save that is being written in the background: wait for it where that is needed, and never lose its failure.

Note [Asynchronous saves]
There is at most one in a process, since each holds a copy of the state in RAM and since all share one process group.
That group is gloo's and the background thread's alone: on the training's group, the thread's collectives would pair up
with the training's, and under NCCL they would need the GPU.

A script may never look at the future, so the save must survive each way in which scripts end. Python waits for
torch's thread at exit. `destroy_process_group()` is made to wait too. A failure that nobody asked for is raised by the
next save or load, or else becomes the exit status.
"""

import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

import torch.distributed as dist

from fsdpkit.runtime import patches
from fsdpkit.runtime.distributed.ranks import on_every_rank

_logger = logging.getLogger("fsdpkit")
_groups: dict[dist.ProcessGroup, dist.ProcessGroup] = {}  # ours, by the default group
_latest: dict[int, "_Saving"] = {}  # by process, since a forked child has none of its parent's threads


class _Saving(Future[None]):
    """A future that knows whether anyone has learnt its outcome."""

    was_asked = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        self.was_asked = True
        return failure


def group() -> dist.ProcessGroup | None:
    """A collective. The process group of the background thread, or None where there are no ranks."""
    if (world := dist.group.WORLD) is None:
        return None
    if world not in _groups:
        _groups.clear()
        _groups[world] = dist.new_group(backend="gloo")
        patches.before_groups_shut_down(_wait_for_latest)
    return _groups[world]


def follow(
    writing: Future[Any], close: Callable[[], None], explain: Callable[[BaseException], Exception]
) -> Future[None]:
    """The user's future for torch's. It ends once `close` has run, and fails with what `explain` makes of an error."""
    saving = _latest[os.getpid()] = _Saving()
    saving.set_running_or_notify_cancel()  # one rank cannot cancel what the others wait for
    _fail_at_exit_if_need_be(os.getpid())

    def finish(_: Future[Any]) -> None:
        try:
            try:
                writing.result()
            finally:
                close()
        except BaseException as error:
            failure = explain(error)
            failure.__cause__ = error
            _logger.error("fsdpkit: %s", failure)
            saving.set_exception(failure)
        else:
            saving.set_result(None)

    writing.add_done_callback(finish)
    return saving


def wait_for_earlier_save() -> None:
    """A collective. Raises the failure of the last asynchronous save, unless some rank has been told of it."""
    if (saving := _latest.get(os.getpid())) is not None:
        wait([saving])
        was_asked = saving.was_asked
        del _latest[os.getpid()]
        failure = saving.exception()
        is_known = any(on_every_rank(lambda: was_asked))
        if failure and not is_known:
            raise failure


def _wait_for_latest() -> None:
    if saving := _latest.get(os.getpid()):
        wait([saving])


@cache
def _fail_at_exit_if_need_be(process: int) -> None:
    def fail_if_need_be() -> None:
        saving = _latest.get(process)
        if saving and not saving.was_asked and (failure := saving.exception()):
            print(f"fsdpkit: save_async failed, and its result was never asked for. {failure}", file=sys.stderr)
            logging.shutdown()
            sys.stdout.flush()
            os._exit(1)  # at this point nothing else changes the exit status

    patches.last_of_all(fail_if_need_be)
