"""Move several files into a folder so that a kill at any moment leaves no mixture of two saves.

Note [The journal]
A file system replaces one file atomically, but Accelerate's and Hugging Face's checkpoints are several files side by
side. So the earlier save's files all go before the first new one comes, and the file that no loader can do without
goes first and comes last. In between, the folder holds a part of one save, which any loader refuses. The steps are
written down beforehand, and if the process dies among them, the next to hold the folder's lock takes the rest.

A change that has nothing to clear away, as with `fsdpkit.save`, leaves the earlier save whole until its last move.
If that move was not made, the change is undone instead.
"""

import dataclasses
import json
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

JOURNAL = "fsdpkit-journal.json"
_MOST_OPEN_FILES = 256


@dataclass(frozen=True)
class Change:
    """What makes a draft the folder's current save. The names are relative, and the steps are taken in this order."""

    clear: tuple[str, ...] = ()  # files of the earlier save that are in the way, the indispensable one first
    set_aside: tuple[str, ...] = ()  # files of unknown origin that a loader would take for a part of the new save
    move: tuple[str, ...] = ()  # from the draft, the indispensable one last
    remove: tuple[str, ...] = ()  # files of the earlier save that can wait until the new one is whole


def commit(change: Change, draft: Path, folder: Path, refuse_lost_lock: Callable[[], None]) -> None:
    """Carry out `change`. The journal is kept beside `draft`, and is left there only if `recover` has work to do."""
    for name in change.move:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder")
    journal = draft.parent / JOURNAL
    unfinished = journal.with_suffix(".unfinished")
    unfinished.write_text(json.dumps({"draft": draft.name} | dataclasses.asdict(change)))
    flush(unfinished)
    refuse_lost_lock()
    unfinished.replace(journal)
    flush(draft.parent)
    try:
        _go_forward(change, draft, folder, refuse_lost_lock)
    except BaseException:
        with suppress(OSError):
            if _undo(change, draft, folder):
                journal.unlink()
        raise
    journal.unlink()


def recover(journal: Path, folder: Path) -> None:
    """Finish or undo the change that a dead process had begun."""
    try:
        fields = json.loads(journal.read_bytes())
        source = fields.pop("draft")
        change = Change(**{step: tuple(names) for step, names in fields.items()})
        names = (source, *change.clear, *change.set_aside, *change.move, *change.remove)
        last, draft = folder / change.move[-1], journal.parent / source
        if not all(map(stays_inside, names)):
            return
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError, IndexError, AttributeError):
        return  # no change was begun, or fsdpkit did not write this
    another_program_has_saved = last.exists() and last.stat().st_mtime > journal.stat().st_mtime
    if not another_program_has_saved and not _undo(change, draft, folder):
        _go_forward(change, draft, folder, lambda: None)


def stays_inside(name: str) -> bool:
    """Names that are read from a file must not lead a deletion out of its folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def flush(path: Path) -> None:
    """A rename may reach the disk before the data that it names, unless that is forced there first."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _go_forward(change: Change, draft: Path, folder: Path, refuse_lost_lock: Callable[[], None]) -> None:
    """Each step may have been taken already."""
    waiting = [name for name in change.move if (draft / name).exists()]
    with ExitStack() as open_files:
        if len(waiting) == len(change.move):
            for index, name in enumerate(change.clear):
                refuse_lost_lock()
                # Freeing a large file takes a while. Open, it is freed only once the folder is whole again.
                if os.name == "posix" and index < _MOST_OPEN_FILES:
                    with suppress(OSError):
                        open_files.enter_context((folder / name).open("rb"))
                (folder / name).unlink(missing_ok=True)
            for name in change.set_aside:
                with suppress(FileNotFoundError):
                    (folder / name).replace(folder / f"{name}.superseded")
        for name in waiting:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if name == change.move[-1]:
                flush(folder)
            (draft / name).replace(folder / name)
        flush(folder)
    for name in change.remove:
        with suppress(OSError):
            (folder / name).unlink(missing_ok=True)
            for parent in list(PurePosixPath(name).parents)[:-1]:
                (folder / parent).rmdir()  # which fails while anything is left in it


def _undo(change: Change, draft: Path, folder: Path) -> bool:
    """Take back the moves that were made, if the earlier save is still the current one."""
    if change.clear or change.set_aside or not (draft / change.move[-1]).exists():
        return False
    for name in change.move:
        if not (draft / name).exists() and (folder / name).exists():
            (folder / name).replace(draft / name)
    return True
