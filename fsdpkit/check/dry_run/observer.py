"""Watch a simulated process for faults that raise no error. The simulator calls `observe` once torch is imported."""

from fsdpkit.check.dry_run import (
    creation_sites,
    loops,
    passes,
    watch_numbers,
    watch_precision,
    watch_ranks,
    watch_training,
    watch_wrappers,
)


def observe() -> None:
    loops.shorten_libraries()
    # Hooks run in this order: `passes` keeps the record that the others read, and `watch_training` clears it.
    for watcher in (
        creation_sites,
        passes,
        watch_ranks,
        watch_training,
        watch_wrappers,
        watch_precision,
        watch_numbers,
    ):
        watcher.install()
