"""Every save is written aside under a lock, and takes the place of the earlier one only when it is whole.

Note [Drafts]
A save is drafted in a hidden folder, its workspace, on the file system of its target:

    run/.fsdpkit-partial/               for a folder `run` that exists
    .run.partial/                       for one that does not, so that a script may resume if and only if `run` exists
    .last.ckpt.fsdpkit-partial/         for a file `last.ckpt`

        fsdpkit-HOST-PID-....lock       see Note [The lock]
        fsdpkit-HOST-PID-.../run/       the draft
        fsdpkit-HOST-PID-.../fsdpkit-journal.json    see Note [The journal]

Whoever gets the lock first clears away the drafts of the dead. It renames each before it deletes it, so a holder that
was only thought dead finds its draft gone and fails, where it might else have published a part of it.
"""

import itertools
import logging
import os
import random
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from torch.distributed.checkpoint import CheckpointException

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.checkpoint.journal import JOURNAL, Change, commit, flush, recover
from fsdpkit.runtime.checkpoint.locking import PREFIX, SUFFIX, Lock, is_ours
from fsdpkit.runtime.distributed.ranks import on_every_rank, on_first_rank, rank_and_count

Result = TypeVar("Result")
# Given the draft and the folder that it is about to enter, says what changes there.
Arrange = Callable[[Path, Path], Change]

_INSIDE = ".fsdpkit-partial"
_URL = re.compile(r"[A-Za-z][\w+.:-]+:/")  # pathlib makes one slash of the two
_POLL_SECONDS = 0.05
# In polls, since the ranks must give up together and their clocks differ: 5 seconds, and half an hour.
_COMPLAIN_POLLS, _GIVE_UP_POLLS = 100, 36_000
_jitter = random.SystemRandom()  # the global generator belongs to the script


def local_path(path: str | os.PathLike[str]) -> Path:
    """`path` made absolute. A URL would silently become a local folder named after its scheme."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise FsdpkitError(f"Expected a path, not {path!r:.80}. Check the order of the arguments.")
    if _URL.match(os.fspath(path)):
        raise FsdpkitError(
            f"{os.fspath(path)} is a URL, and checkpoints are read and written only on a file system. "
            "Give a local or mounted path that all ranks see, and copy it to or from there."
        )
    return Path(path).expanduser().absolute()


class Draft:
    """A save in the making. Write it at `path`, then publish it, and close it in any case."""

    def __init__(self, target: Path, is_file: bool = False) -> None:
        self._name = target.name if target.name not in ("", "..") else "draft"
        self._is_file = is_file
        self.target = target if is_file else target.resolve()
        self.lock = Lock(self._workspace())

    @property
    def path(self) -> Path:
        return self.path_of(self.lock.name)

    def path_of(self, lock_name: str) -> Path:
        """Where the holder of that lock drafts the same target."""
        return self._workspace_of(lock_name) / lock_name / self._name

    def try_to_open(self) -> str | None:
        """Take the lock and return None, or else say who has it."""
        if self.target.is_file() and not self._is_file:
            raise FsdpkitError(f"{self.target} is a file, and a checkpoint is a folder. Save to another path.")
        self.lock = Lock(self._workspace())
        if holder := self.lock.acquire():
            return holder
        try:
            if self.lock.folder != self._workspace():  # the last holder has just made the folder
                self.lock.release()
                return "another save"
            _clear_drafts_of_the_dead(self.lock.folder)
            _sweep(self.target.parent)
            if not self._is_file:
                _sweep(self.target)
            self.path.parent.mkdir()
            if not self._is_file:
                self.path.mkdir()
        except BaseException:
            self.close()
            raise
        return None

    def publish_file(self) -> None:
        self._refuse_lost_lock()
        flush(self.path)
        self.path.replace(self.target)
        flush(self.target.parent)

    def publish_folder(self, arrange: Arrange) -> None:
        self._refuse_lost_lock()
        self._flush()
        if self.lock.folder.name != _INSIDE and self.target.exists():
            # The folder has appeared meanwhile, perhaps for a log, and is under another lock now.
            with drafting(self.target) as inside:
                for entry in self.path.iterdir():
                    shutil.move(entry, inside.path / entry.name)
                return inside.publish_folder(arrange)
        change = arrange(self.path, self.target)
        self._flush()
        self._refuse_lost_lock()
        if self.lock.folder.name != _INSIDE:
            self.path.rename(self.target)
            flush(self.target.parent)
        elif change.move:
            commit(change, self.path, self.target, self._refuse_lost_lock)
        return None

    def close(self) -> None:
        if not (self.path.parent / JOURNAL).exists():
            shutil.rmtree(self.path.parent, ignore_errors=True)
        self.lock.release()

    def _flush(self) -> None:
        for entry in (*self.path.rglob("*"), self.path):
            if not entry.is_symlink():
                flush(entry)

    def _workspace(self) -> Path:
        if self._is_file:
            return self.target.with_name(f".{self.target.name}{_INSIDE}")
        return self.target / _INSIDE if self.target.exists() else self._beside()

    def _beside(self) -> Path:
        return self.target.parent / f".{self.target.name}.partial"

    def _workspace_of(self, lock_name: str) -> Path:
        if lock_name == self.lock.name:
            return self.lock.folder
        return self._beside() if _sees(self._beside(), lock_name) else self.target / _INSIDE

    def _refuse_lost_lock(self) -> None:
        if not self.lock.is_held():
            raise FsdpkitError(
                f"The save's lock in {self.lock.folder} is gone: it was deleted, or this process stalled and another "
                "job took over. Save again, and give each job a folder of its own."
            )


@contextmanager
def drafting(target: Path, is_file: bool = False) -> Iterator[Draft]:
    """A draft for this process alone, once no other save is writing to `target`."""
    draft = Draft(target, is_file)
    _wait_for_turn(target, draft.try_to_open)
    try:
        yield draft
    finally:
        draft.close()


def open_on_first_rank(target: Path, is_file: bool = False) -> tuple[Path, Draft | None]:
    """A collective. Where rank 0 drafts `target`, and on rank 0 that draft. The caller closes it."""
    draft = Draft(target, is_file)
    _wait_for_turn(target, lambda: on_first_rank(draft.try_to_open))
    try:
        return on_first_rank(lambda: draft.path), draft if rank_and_count()[0] == 0 else None
    except BaseException:
        draft.close()
        raise


@contextmanager
def drafting_on_each_file_system(target: Path) -> Iterator[tuple[Path, Draft | None]]:
    """A collective. Where this rank writes, and the draft if this rank holds it.

    Machines may have a disk each. So rank 0 opens a draft, then the first rank that does not see that one, and so on.
    """
    draft, rank = Draft(target), rank_and_count()[0]
    opened: dict[int, str] = {}  # the name of each holder's lock, by its rank

    def visible() -> Path | None:
        return next(filter(is_visible, map(draft.path_of, opened.values())), None)

    def attempt() -> str | None:
        while False in (seeing := on_every_rank(lambda: visible() is not None)):
            opener = seeing.index(False)
            if opener in opened:
                raise FsdpkitError(f"The draft of {target} was deleted as it was begun. Save again.")
            opens = draft.try_to_open if rank == opener else lambda: None
            holder, name = on_every_rank(lambda: (opens(), draft.lock.name))[opener]  # noqa: B023
            if holder:
                return holder
            opened[opener] = name
        return None

    try:
        _wait_for_turn(target, attempt)
        yield visible() or draft.path, draft if rank in opened else None
    finally:
        if rank in opened:
            draft.close()


def read_one_save(folder: Path, read: Callable[[], Result]) -> Result:
    """A collective. `read`'s result for a folder that was not saved to meanwhile.

    The folder is not written to, unless a save was killed there or comes in between. Then `read` runs under the lock.
    """

    def is_settled(stamp: object) -> bool:
        return not any(folder.glob(f"{_INSIDE}/*/{JOURNAL}")) and stamp == _stamp(folder)

    before = _stamp(folder)
    if not all(on_every_rank(lambda: os.access(folder, os.W_OK) and folder.is_dir())):
        return read()
    if all(on_every_rank(lambda: is_settled(before))):
        try:
            result = read()
        except (Exception, CheckpointException):
            if all(on_every_rank(lambda: is_settled(before))):
                raise
        else:
            if all(on_every_rank(lambda: is_settled(before))):
                return result
    with drafting_on_each_file_system(folder):
        return read()


def discard(folder: Path) -> None:
    """Delete a checkpoint that its library's limit has no room for. A kill leaves all of it or none."""
    with suppress(OSError), drafting(folder, is_file=True) as draft:
        try:
            folder.rename(draft.path)
        except OSError:  # an overlay file system renames no folder from below
            shutil.rmtree(folder)


def is_visible(draft: Path) -> bool:
    return _sees(draft.parent.parent, draft.parent.name)


@contextmanager
def reporting_failure(target: Path, verb: str = "save to") -> Iterator[None]:
    try:
        yield
    except (OSError, CheckpointException, FsdpkitError) as error:
        raise could_not_write(target, error, verb) from error


def could_not_write(target: Path, error: BaseException, verb: str = "save to") -> FsdpkitError:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    cause = str(error) if isinstance(error, FsdpkitError) else f"{type(error).__name__}: {error}."
    if isinstance(error, OSError):
        cause += " Check that the path is writable and has room for a second checkpoint."
    if any(target.glob(f"{_INSIDE}/*/{JOURNAL}")):
        return FsdpkitError(f"Could not finish the save to {target}. The next save or load there will. {cause}")
    return FsdpkitError(f"Could not {verb} {target}, and left it as it was. {cause}")


def _stamp(folder: Path) -> dict[str, tuple[int, int]]:
    """Changes with every save, and not with the logs that a script keeps in the folder."""
    stamp = {}
    for pattern in ("fsdpkit.json", "*.safetensors", "*.bin"):
        for file in folder.glob(pattern):
            with suppress(FileNotFoundError):
                stamp[file.name] = ((status := file.stat()).st_ino, status.st_mtime_ns)
    return stamp


def _wait_for_turn(target: Path, attempt: Callable[[], str | None]) -> None:
    """Between attempts no rank waits in a collective, where NCCL would give up after ten minutes."""
    for polls in itertools.count():
        if (holder := attempt()) is None:
            return
        if polls == _COMPLAIN_POLLS and rank_and_count()[0] == 0:
            logging.getLogger("fsdpkit").warning(f"fsdpkit is waiting for {holder}, which is saving to {target}.")
        if polls == _GIVE_UP_POLLS:
            raise FsdpkitError(f"{target} is still being saved to by {holder}. End that job, or use another path.")
        time.sleep(_jitter.uniform(0, 2 * _POLL_SECONDS))


def _sees(workspace: Path, name: str) -> bool:
    """By listing, since NFS answers a look-up from its cache."""
    try:
        return workspace.name in os.listdir(workspace.parent) and name in os.listdir(workspace)
    except OSError:
        return False


def _clear_drafts_of_the_dead(workspace: Path) -> None:
    """Call it under the workspace's lock."""
    for name in os.listdir(workspace):
        if name.startswith(PREFIX) and not name.endswith(SUFFIX) and not is_ours(name):
            draft = workspace / name
            with suppress(OSError):  # an overlay file system renames no folder from below
                draft = draft.rename(workspace / f"{PREFIX}dead-{secrets.token_hex(6)}")
            if workspace.name == _INSIDE:
                recover(draft / JOURNAL, workspace.parent)
            shutil.rmtree(draft, ignore_errors=True)


def _sweep(folder: Path) -> None:
    """Clear what killed saves left in `folder` under other names. The next export is seldom named as the last."""
    for workspace in folder.glob(".?*[.-]partial"):
        with suppress(OSError):
            is_drafted_in = workspace.name != _INSIDE and any(workspace.glob(f"{PREFIX}*"))
            if is_drafted_in and (lock := Lock(workspace)).acquire() is None:
                try:
                    _clear_drafts_of_the_dead(workspace)
                finally:
                    lock.release()
