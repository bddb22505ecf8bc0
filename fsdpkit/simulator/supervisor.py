"""The supervisor's end of the socket: route the ranks' traffic, and keep what the processes report."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, Listener
from typing import Any

from fsdpkit.simulator.collective_matcher import CollectiveMatcher, Peer
from fsdpkit.simulator.outcome import Cause, Clue, Failure, Outcome, Usage
from fsdpkit.simulator.settings import Simulation


class Supervisor:
    def __init__(self, address: str, simulation: Simulation, keep_downloads: Callable[[], None]) -> None:
        self.changed = threading.Condition()
        self.traffic = CollectiveMatcher(self.fail)
        self.failure: Failure | None = None
        self.processes: dict[Peer, int] = {}  # the pids of those that are still at work
        self.stopped = False
        self._simulation = simulation
        self._keep_downloads = keep_downloads
        self._usages: dict[int, tuple[Usage, ...]] = {}  # by pid
        self._overlaps: list[set[int]] = []  # the pids that were alive together
        self._notes: dict[Clue, None] = {}
        self._observations: list[Any] = []
        self._steps = 0
        self._tasks: list[Any] = []
        self._idle: list[Peer] = []
        self._answers: list[Any] = []
        self._listener = Listener(address, "AF_UNIX", backlog=128)
        threading.Thread(target=self._accept, daemon=True).start()

    def fail(self, failure: Failure) -> None:
        """Only the first failure counts: later ones follow from it."""
        self.failure = self.failure or failure
        self.changed.notify_all()

    def hand_out(self, task: Any) -> list[Any]:
        with self.changed:
            self._tasks.append(task)
            self._answers = []
            while self._idle:
                self._idle.pop().reply(task)
            return self._answers

    def close(self) -> None:
        self.traffic.let_everyone_go()
        self._listener.close()

    def outcome(self, timed_out: bool) -> Outcome:
        with self.changed:
            notes, observations = tuple(self._notes), tuple(self._observations)
            return Outcome(self._all_usages(), self.failure, notes, self._steps, self.stopped, timed_out, observations)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept(),), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        def reply(answer: Any) -> None:
            with contextlib.suppress(OSError):  # the asker has died, which its own thread will notice
                connection.send(answer)

        peer = Peer(reply)
        try:
            while True:
                name, *arguments = connection.recv()
                with self.changed:
                    (getattr(self, f"_on_{name}", None) or getattr(self.traffic, name))(peer, *arguments)
                # Like a CUDA stream, what a rank sends after a collective waits behind it.
                peer.is_free.wait()
        except Exception as error:
            with self.changed:
                if not isinstance(error, (EOFError, OSError)):  # or the job would wait for an answer for ever
                    self.fail(Failure(Cause.UNKNOWN, f"The simulator's supervisor failed: {error!r}"))
                self._on_done(peer)
        connection.close()

    def _on_started(self, peer: Peer, pid: int) -> None:
        self.processes[peer] = pid
        self._overlaps.append(set(self.processes.values()))

    def _on_done(self, peer: Peer, stopped: bool = False) -> None:
        self.stopped |= stopped
        self.processes.pop(peer, None)
        self.traffic.leave(peer)
        self.changed.notify_all()

    def _on_usage(self, peer: Peer, pid: int, usages: tuple[Usage, ...], steps: int) -> None:
        self._usages[pid], self._steps = usages, max(self._steps, steps)

    def _on_failed(self, peer: Peer, failure: Failure) -> None:
        self.fail(failure)

    def _on_note(self, peer: Peer, note: Clue) -> None:
        self._notes[note] = None

    def _on_observation(self, peer: Peer, observation: Any) -> None:
        self._observations.append(observation)

    def _on_downloaded(self, peer: Peer) -> None:
        self._keep_downloads()
        peer.reply(None)

    def _on_next_task(self, peer: Peer, number: int) -> None:
        if number < len(self._tasks):
            peer.reply(self._tasks[number])
        else:
            self._idle.append(peer)

    def _on_answer(self, peer: Peer, answer: Any) -> None:
        self._answers.append(answer)
        self.traffic.leave(peer)  # a rank that still waits for this one does so in vain
        self.changed.notify_all()

    def _all_usages(self) -> tuple[Usage, ...]:
        cluster = self._simulation.cluster
        gpus = cluster.gpus * cluster.machines
        usages = [Usage(number, gpu) for number, gpu in enumerate(gpus)]
        for pids in self._overlaps:
            together: dict[int, Usage] = {}
            for usage in (usage for pid in sorted(pids) for usage in self._usages.get(pid, ())):
                together[usage.number] = _add(together[usage.number], usage) if usage.number in together else usage
            for number, usage in together.items():
                usages[number] = max(usage, usages[number], key=lambda usage: usage.peak_reserved)

        # The last rank that ran stands in for those that did not.
        running, share = self._simulation.running_ranks, len(gpus) // cluster.ranks
        for number in range(running * share, cluster.ranks * share):
            usages[number] = replace(usages[(running - 1) * share + number % share], number=number, gpu=gpus[number])
        return tuple(usages)


def _add(first: Usage, second: Usage) -> Usage:
    """Two processes on one GPU, as if their peaks coincided."""
    return replace(
        max(first, second, key=lambda usage: usage.peak_allocated),
        peak_allocated=first.peak_allocated + second.peak_allocated,
        peak_reserved=first.peak_reserved + second.peak_reserved,
        uses=dict(Counter(first.uses) + Counter(second.uses)),
        processes=first.processes + second.processes,
    )
