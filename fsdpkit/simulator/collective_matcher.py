"""Match the ranks' collectives, messages and store keys, and tell when they can never match."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fsdpkit.simulator.outcome import Cause, Clue, Failure, Site

# A rank that asks the store the same question for this long, while nothing else happens, is waiting.
_POLLING_SECONDS = 3.0


class Piece(NamedTuple):
    """A tensor on its way to another rank."""

    data: bytes | None  # None if it has a shape only
    numel: int
    doubt: int  # how far its values are made up


@dataclass(frozen=True)
class Wait:
    what: str  # the same text on all ranks, if they match
    stack: tuple[Site, ...]
    gpu: int | None = None  # set where NCCL needs each rank on a GPU of its own


@dataclass(eq=False)
class Peer:
    """One thread of a rank."""

    reply: Callable[[Any], None]
    rank: int | None = None
    wait: Wait | None = None
    polled_at: float | None = None
    is_free: threading.Event = field(default_factory=threading.Event)  # not while an announcement is open

    def __post_init__(self) -> None:
        self.is_free.set()


@dataclass
class _Transfer:
    sent: bool = False
    posted: bool = False
    payload: Any = None
    waiting: list[Peer] = field(default_factory=list)


class CollectiveMatcher:
    """Not thread-safe: the caller holds a lock."""

    def __init__(self, fail: Callable[[Failure], None]) -> None:
        self._fail = fail
        self._forget_everything()

    def _forget_everything(self) -> None:
        self._peers: set[Peer] = set()
        self._expected: set[int] = set()
        self._arrived: set[int] = set()
        self._meetings: dict[Hashable, dict[int, tuple[Peer, Sequence[Any]]]] = defaultdict(dict)
        self._unmatched: dict[Hashable, deque[_Transfer]] = defaultdict(deque)
        self._tickets: dict[tuple[int | None, int], _Transfer] = {}
        self._store: dict[str, bytes] = {}
        self._readers: dict[Peer, Sequence[str]] = {}
        self._progress_at = time.monotonic()

    def join(self, peer: Peer, rank: int, running: Sequence[int]) -> None:
        peer.rank = rank
        self._peers.add(peer)
        self._arrived.add(rank)
        self._expected.update(running)

    def leave(self, peer: Peer) -> None:
        if peer in self._peers:
            self._peers.remove(peer)
            if not self._peers:  # a later spawn starts afresh
                self._forget_everything()

    def let_everyone_go(self) -> None:
        for peer in list(self._peers):
            peer.is_free.set()

    def exchange(self, peer: Peer, group: str, members: tuple[int, ...], wait: Wait, pieces: Sequence[Any]) -> None:
        """Once all members have come, give each the pieces meant for it. Every collective is built on this."""
        assert peer.rank is not None
        self._block(peer, wait)
        meeting = self._meetings[group, members]
        meeting[peer.rank] = peer, pieces
        if len(meeting) < len(members):
            return
        present = [meeting[rank][0] for rank in members]
        waits = [member.wait for member in present if member.wait]
        gpus = [other.gpu for other in waits if other.gpu is not None]
        if len({other.what for other in waits}) > 1:
            self._fail(_failure("The ranks call collectives that do not match, so the job would hang.", present))
        elif len(set(gpus)) < len(gpus):
            shared = next(gpu for gpu in gpus if gpus.count(gpu) > 1)
            sharing = [member for member in present if member.wait and member.wait.gpu == shared]
            message = (
                f"Duplicate GPU detected: rank {sharing[0].rank} and rank {sharing[1].rank} are both on cuda:{shared}. "
                "NCCL needs a GPU for each rank: call torch.cuda.set_device(local_rank) first."
            )
            self._fail(_failure(message, sharing))
        else:
            del self._meetings[group, members]
            for position, member in enumerate(present):
                self._release(member, [meeting[rank][1][position] for rank in members])

    def announce(self, peer: Peer, group: str, members: tuple[int, ...], wait: Wait, pieces: Sequence[Any]) -> None:
        """An exchange that the rank does not wait for, since it has no use for the values."""
        peer.is_free.clear()
        self.exchange(peer, group, members, wait, pieces)

    def post(self, peer: Peer, ticket: int, route: Hashable, sends: bool, payload: Any) -> None:
        """Start a send or a receive, without waiting for the other side."""
        queue = self._unmatched[route]
        if queue and queue[0].sent != sends:
            transfer = queue.popleft()
        else:
            queue.append(transfer := _Transfer())
        if sends:
            transfer.sent, transfer.payload = True, payload
        else:
            transfer.posted = True
        self._tickets[peer.rank, ticket] = transfer
        self._complete(transfer)

    def collect(self, peer: Peer, ticket: int, wait: Wait) -> None:
        transfer = self._tickets.pop((peer.rank, ticket))
        self._block(peer, wait)
        transfer.waiting.append(peer)
        self._complete(transfer)

    def read_keys(self, peer: Peer, keys: Sequence[str], wait: Wait) -> None:
        self._block(peer, wait)
        self._readers[peer] = keys
        self._wake_readers()

    def change_key(self, peer: Peer, key: str, change: Callable[[bytes | None], bytes | None], wait: Wait) -> None:
        """Apply `change` to a key's value, where None is absence, and reply with the result."""
        before = self._store.pop(key, None)
        after = change(before)
        if after is not None:
            self._store[key] = after
        self._release(peer, after, progress=after != before)
        if after == before:
            peer.wait, peer.polled_at = wait, time.monotonic()
        self._wake_readers()

    @property
    def everyone_waits(self) -> bool:
        now = time.monotonic()
        settled = now - self._progress_at > _POLLING_SECONDS
        return bool(self._peers) and all(
            peer.wait and (peer.polled_at is None or (settled and now - peer.polled_at < 1)) for peer in self._peers
        )

    @property
    def has_ranks(self) -> bool:
        return bool(self._peers)

    @property
    def latecomers(self) -> set[int]:
        return self._expected - self._arrived

    def deadlock(self) -> Failure:
        ended = self._arrived - {peer.rank for peer in self._peers}
        absent = [Clue(f"rank {rank} has ended", None) for rank in sorted(ended)]
        absent += [Clue(f"rank {rank} never called init_process_group", None) for rank in sorted(self.latecomers)]
        waiting = sorted(self._peers, key=lambda peer: peer.rank or 0)
        return _failure("Every rank waits for something that will not come, so the job would hang.", waiting, absent)

    def _block(self, peer: Peer, wait: Wait) -> None:
        peer.wait, peer.polled_at, self._progress_at = wait, None, time.monotonic()

    def _release(self, peer: Peer, answer: Any, progress: bool = True) -> None:
        peer.wait = peer.polled_at = None
        if progress:
            self._progress_at = time.monotonic()
        if peer.is_free.is_set():
            peer.reply(answer)
        peer.is_free.set()

    def _complete(self, transfer: _Transfer) -> None:
        while transfer.sent and transfer.posted and transfer.waiting:
            self._release(transfer.waiting.pop(), transfer.payload)

    def _wake_readers(self) -> None:
        for peer, keys in list(self._readers.items()):
            if all(key in self._store for key in keys):
                del self._readers[peer]
                self._release(peer, [self._store[key] for key in keys])


def _failure(message: str, peers: Sequence[Peer], others: Sequence[Clue] = ()) -> Failure:
    waits = [(peer.rank, peer.wait) for peer in peers if peer.wait]
    clues = [Clue(f"rank {rank} waits in {wait.what}", wait.stack[-1] if wait.stack else None) for rank, wait in waits]
    rank, first = waits[0]
    return Failure(Cause.COLLECTIVE, message, first.stack, (*clues, *others), rank)


@dataclass(frozen=True)
class StoreChange:
    """An edit of one key, which the supervisor applies in one step."""

    action: str
    value: bytes = b""
    expected: bytes = b""

    def __call__(self, before: bytes | None) -> bytes | None:
        match self.action:
            case "set":
                return self.value
            case "add":
                return b"%d" % (int(before or 0) + int(self.value))
            case "compare_set":
                return self.value if (before or b"") == self.expected else before
            case "delete":
                return None
        return before
