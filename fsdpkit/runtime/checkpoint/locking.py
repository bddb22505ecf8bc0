"""A lock that keeps saves apart, whether they come from threads, jobs or machines, and that outlives no holder.

Note [The lock]
Whoever wants the lock creates a file of its own in the lock's folder, and then looks for the files of others. If one
of those belongs to a live process, it takes its own file away again and tries later. Of two that come at once, at
least one sees the other. A name is never used twice, so removing a dead holder's file cannot hit a live one's.

No one test tells a dead holder from a live one on every file system, so there are two:

- The holder keeps a POSIX lock on its file, which the kernel drops when the process dies. A file that is still
  locked has a live holder. A file that is not has a dead one, if it was made on this machine.
- Cluster file systems are often mounted so that locks stay on their machine, or without any. So the holder also
  touches its file every second, and another machine's holder counts as dead once it has been silent for a lease.

Locks from `flock`, which lock libraries use, would be inherited by the workers that a data loader forks during an
asynchronous save, and would have only the first test.
"""

import errno
import hashlib
import os
import secrets
import socket
import threading
from contextlib import suppress
from pathlib import Path

if os.name == "posix":
    import fcntl

PREFIX = "fsdpkit-"  # of all that is put into a lock's folder, and so of all that may be deleted there
SUFFIX = ".lock"
_HEARTBEAT_SECONDS = 1
_LEASE_SECONDS = 30

# This process's locks, by their files' names. It must not open those: closing any descriptor drops a POSIX lock.
_ours: dict[str, "Lock"] = {}


class Lock:
    """One attempt at the lock of `folder`, and then the holding of it."""

    def __init__(self, folder: Path) -> None:
        self._process = os.getpid()
        self.name = f"{PREFIX}{socket.gethostname()}-{self._process}-{_machine()}-{secrets.token_hex(6)}"
        self.folder = folder
        # The thread that may take the lock again while it holds it, as a hook that saves inside a save does.
        self.thread: int | None = threading.get_ident()
        self._file = folder / f"{self.name}{SUFFIX}"
        self._descriptor: int | None = None
        self._released = threading.Event()

    def acquire(self) -> str | None:
        """Take the lock and return None, or else say who has it. This does not wait."""
        _ours[self._file.name] = self
        try:
            holder = self._contend()
        except BaseException:
            self.release()
            raise
        if holder is None:
            threading.Thread(target=self._keep_touching, name="fsdpkit-lock", daemon=True).start()
        else:
            self.release()
        return holder

    def is_held(self) -> bool:
        """False if another machine has taken this process for dead."""
        return self._file.exists()

    def release(self) -> None:
        self._released.set()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        with suppress(OSError):
            self._file.unlink()
        _ours.pop(self._file.name, None)
        with suppress(OSError):  # others are waiting in it
            self.folder.rmdir()

    def _contend(self) -> str | None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            with suppress(FileExistsError):
                self.folder.mkdir()
            self._descriptor = os.open(self._file, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)
            if _lock(self._descriptor, exclusive=True) is False:
                return "another save"  # which is testing this very file
            now = self._file.stat().st_mtime  # by the file system's clock, since the machines' own may disagree
            for name in os.listdir(self.folder):
                if name.startswith(PREFIX) and name.endswith(SUFFIX) and self._is_rival(self.folder / name, now):
                    host, process, *_ = [*name.removeprefix(PREFIX).rsplit("-", 3), "?"]
                    return f"process {process} on {host}"
        except FileNotFoundError:  # the last holder has just removed the folder
            return "another save"
        # In the moment before the file was locked, a rival may have taken it for a dead holder's.
        return None if self.is_held() else "another save"

    def _is_rival(self, file: Path, now: float) -> bool:
        """Whether `file` has a live holder. If not, it is removed."""
        if is_ours(file.name):
            return (other := _ours.get(file.name)) is not None and other.thread != self.thread
        try:
            descriptor = os.open(file, os.O_RDONLY)  # opening makes NFS fetch the time anew
        except FileNotFoundError:
            return False
        try:
            if (is_free := _lock(descriptor, exclusive=False)) is False:
                return True
            is_known_dead = is_free is True and f"-{_machine()}-" in file.name
            if not is_known_dead and abs(now - os.fstat(descriptor).st_mtime) < _LEASE_SECONDS:
                return True
            file.unlink(missing_ok=True)
            return False
        finally:
            os.close(descriptor)

    def _keep_touching(self) -> None:
        while not self._released.wait(_HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(self._file)


def is_ours(name: str) -> bool:
    """Whether this process holds the lock of that name. A forked child does not hold its parent's."""
    lock = _ours.get(name.removesuffix(SUFFIX) + SUFFIX)
    return lock is not None and lock._process == os.getpid()


def _lock(descriptor: int, exclusive: bool) -> bool | None:
    """Whether the kernel granted a lock, or None where the file system has none."""
    if os.name != "posix":
        return None
    try:
        fcntl.lockf(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EACCES, errno.EAGAIN) else None
    return True


def _machine() -> str:
    """The same for processes that are sure to see each other's locks. Host names alone repeat among containers."""
    boot = ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{socket.gethostname()} {boot}".encode()).hexdigest()[:12]
