"""Tell every rank why the job ended. On another machine, all that a dead rank leaves is a closed connection."""

import sys
import traceback
from contextlib import suppress
from functools import cache, partial
from types import TracebackType

import torch.distributed as dist

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime import patches

_FIRST_FAILURE = "fsdpkit/first_failure"
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")
_NO_WORD = (
    "another rank went away without an error of its own. It exited early or was killed, often for lack of RAM; "
    "the launcher on its machine names it."
)


@cache
def report_failures(store: dist.Store, rank: int) -> None:
    def hook(
        earlier_hook: patches.ExceptHook, kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        lost_peer = isinstance(error, RuntimeError) and any(text in str(error) for text in _LOST_PEER)
        ours = f"rank {rank} failed first, with {traceback.format_exception_only(error)[0].strip()}"
        first = _NO_WORD if lost_peer else ours
        with suppress(RuntimeError):  # the store may have gone with rank 0
            first = store.compare_set(_FIRST_FAILURE, "", first).decode()
        earlier_hook(kind, error, frames)
        if first not in ours:
            print(f"fsdpkit: {first}", file=sys.stderr, flush=True)

    patches.around_uncaught_errors(lambda earlier_hook: partial(hook, earlier_hook))


def refuse_to_wait_for_the_dead(store: dist.Store) -> None:
    if store.check([_FIRST_FAILURE]):
        raise FsdpkitError(f"Stopped waiting for the other ranks: {store.get(_FIRST_FAILURE).decode()}")
