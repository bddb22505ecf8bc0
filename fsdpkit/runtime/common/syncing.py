"""The switch that accumulation uses, under DDP's name and FSDP2's."""

from collections.abc import Iterator
from contextlib import contextmanager


class Syncing:
    syncing = True  # False during the early micro-batches of an accumulation

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self.syncing = self.syncing, False
        try:
            yield
        finally:
            self.syncing = before

    def set_syncing(self, syncing: bool) -> None:
        self.syncing = syncing
