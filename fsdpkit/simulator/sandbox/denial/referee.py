"""Decide which of a script's system calls may change a file.

[Note: Why Landlock is not enough]

Landlock does not cover a file's mode, owner, times or attributes, and before Linux 6.2 not its size either. It has to
leave /dev/shm writable, for the semaphores and tensors that processes share, although people also keep data there.
And it does not tell us what it has refused. So seccomp shows us each call first, and this referee closes those gaps.
Landlock still stands behind it for contents and names, so nothing is lost there if the referee misreads a path.
"""

import errno
import os
import stat

from fsdpkit.simulator.sandbox.denial.landlock import SHARED_MEMORY, logs
from fsdpkit.simulator.sandbox.denial.seccomp import WRITES, Change
from fsdpkit.simulator.sandbox.denial.system_calls import Effect


class Referee:
    def __init__(self, scratch: str, landlock_version: int) -> None:
        self.denied: list[str] = []
        self._scratch, self._landlock_version = scratch, landlock_version
        self._logs = list(logs().values())
        self._shared_memory = os.path.realpath(SHARED_MEMORY)
        self._shared_objects: set[str] = set()  # that the script has made

    def judge(self, change: Change) -> int | None:
        """The errno for the call, 0 if we have carried it out, or None to leave it to the kernel."""
        if self._makes_shared_object(change):
            self._shared_objects.add(change.paths[-1])
        real = [path for path in change.paths if not self._is_the_scripts(path)]
        if not real:
            return self._rename(*change.paths) if self._landlock_would_refuse(change) else None
        if change.effect is Effect.OPEN and (not change.flags & WRITES or self._is_stream(real[0])):
            return None
        if error := _error_in_any_case(change):
            return error
        if not any("__pycache__" in path or ".pyc" in path for path in real):  # Python does without its bytecode
            self.denied.append(real[-1])
        return errno.EACCES

    def _is_in_scratch(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self._scratch}/")

    def _is_the_scripts(self, path: str) -> bool:
        # What has no name, such as a pipe or a file that has been unlinked, cannot be a file of the user's.
        is_nameless = path.startswith("/proc/") or (path.endswith(" (deleted)") and not os.path.lexists(path))
        return self._is_in_scratch(path) or path in self._shared_objects or is_nameless

    def _makes_shared_object(self, change: Change) -> bool:
        """shm_open passes O_NOFOLLOW, and sem_open links a name that starts with "sem."; other writers seldom do."""
        folder, name = os.path.split(path := change.paths[-1])
        if folder != self._shared_memory or os.path.lexists(path):
            return False
        if change.effect is Effect.LINK:
            return change.paths[0] in self._shared_objects
        is_made = change.effect is Effect.OPEN and bool(change.flags & os.O_CREAT)
        return is_made and (bool(change.flags & os.O_NOFOLLOW) or name.startswith("sem."))

    def _is_stream(self, path: str) -> bool:
        """A terminal, /dev/null and the like, or the file that our output goes to."""
        try:
            status = os.stat(path)
        except OSError:
            return False
        return stat.S_ISCHR(status.st_mode) or any(os.path.samestat(status, log) for log in self._logs)

    def _landlock_would_refuse(self, change: Change) -> bool:
        """Before Linux 5.19, it lets nothing move to another folder, even within the scratch folder."""
        is_plain_rename = change.effect is Effect.RENAME and not change.flags
        return self._landlock_version < 2 and is_plain_rename and all(map(self._is_in_scratch, change.paths))

    @staticmethod
    def _rename(source: str, target: str) -> int:
        os.rename(source, target)
        return 0


def _error_in_any_case(change: Change) -> int | None:
    """`mkdir -p` and `rm -f` count on these errors, and nothing was kept from them."""
    first, last = os.path.lexists(change.paths[0]), os.path.lexists(change.paths[-1])
    creates = change.effect is Effect.MAKE or (change.effect is Effect.OPEN and change.flags & os.O_CREAT)
    if not first and not creates:
        return errno.ENOENT
    is_exclusive = (
        change.flags & os.O_EXCL if change.effect is Effect.OPEN else change.effect in (Effect.MAKE, Effect.LINK)
    )
    return errno.EEXIST if last and is_exclusive else None
