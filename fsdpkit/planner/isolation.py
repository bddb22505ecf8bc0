"""Run the user's code in a forked copy of this process, so that nothing that it does comes back but its result.

Note [Reading a batch aside]
A dataset changes when it is read: it opens files lazily, draws from generators of its own, and fills caches. Pickling
it for another process would copy all its data, and many cannot be pickled. A fork is what a loader's workers are, so
datasets are built to bear it, and it copies nothing until it is written to.

A fork still shares four things with its parent, which the child gives up before it runs anything:

- Open files have one position. The child opens each again, and loses its pipes and sockets.
- Shared memory, as under `multiprocessing.Value`, stays shared. The child maps it privately.
- The file system. The files that the child writes are thrown away, and its other changes are refused.
- The process group, whose threads the child lacks. A barrier passes, and any other collective is refused.
"""

import ctypes
import faulthandler
import gc
import mmap
import multiprocessing
import os
import pickle
import signal
import stat
import sys
import tempfile
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from fsdpkit.planner.writing_aside import keep_files_unchanged
from fsdpkit.simulator.sandbox.denial import landlock

if os.name == "posix":
    import fcntl
    import resource

_MOST_SECONDS = 120
_MOST_COPIED_BYTES = 2**26  # of one shared mapping; a larger one becomes read-only
_MAP_FIXED = 0x10  # on Linux
_COLLECTIVES = ("allreduce", "allgather", "broadcast", "gather", "scatter", "reduce", "send", "recv")


class IsolationError(Exception):
    """The function failed, or tried what would have reached beyond the copy. The message says which."""


def run_in_a_copy(function: Callable[[], Any]) -> Any:
    """`function`'s result, which must be picklable."""
    if not hasattr(os, "fork"):
        raise IsolationError("this system cannot fork a process")
    answers, line = multiprocessing.Pipe(duplex=False)
    with answers, line, tempfile.TemporaryDirectory(prefix="fsdpkit-") as scratch:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # of threads; the time limit covers a deadlock
                child = os.fork()
        except OSError as error:
            raise IsolationError(f"no process could be forked for it ({error})") from error
        if not child:
            _answer(function, line, os.path.realpath(scratch))
        line.close()
        try:
            if not answers.poll(_MOST_SECONDS):
                raise IsolationError(f"it took more than {_MOST_SECONDS} seconds")
            result, failure = pickle.loads(answers.recv_bytes())
        except EOFError:
            raise IsolationError("it crashed, as it does if it writes to a large block of shared memory") from None
        finally:
            _end(child)
    if failure:
        raise IsolationError(failure)
    return result


def _end(child: int) -> None:
    with suppress(OSError):
        os.kill(child, signal.SIGKILL)
    with suppress(OSError):  # and any program that it has started
        os.killpg(child, signal.SIGKILL)
    with suppress(ChildProcessError):
        os.waitpid(child, 0)


def _answer(function: Callable[[], Any], line: Connection, scratch: str) -> NoReturn:
    try:
        try:
            _leave_the_parent_alone(line.fileno(), scratch)
            result = function()
            try:
                answer = pickle.dumps((result, None))
            except (pickle.PicklingError, AttributeError):  # of a class that has no name to be found by
                answer = cloudpickle.dumps((result, None))
        except BaseException as error:
            text = str(error).strip().partition("\n")[0][:200]
            answer = pickle.dumps(
                (None, text if isinstance(error, IsolationError) else f"{type(error).__name__}: {text}")
            )
        line.send_bytes(answer)
    finally:
        os._exit(0)  # past the exit handlers and buffers, which are the parent's


def _leave_the_parent_alone(line: int, scratch: str) -> None:
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash here is an answer, and must leave no core file
    gc.freeze()  # the finalizers of the parent's garbage may delete its temporary files
    os.setpgid(0, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, 2 * _MOST_SECONDS)  # in case the parent is killed
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    if sys.platform == "linux":
        _unshare_memory()
    _unshare_descriptors(line)
    _refuse_collectives()
    keep_files_unchanged(scratch)
    if sys.platform == "linux":
        with suppress(OSError):  # a machine without Landlock must still plan
            landlock.restrict(scratch, landlock.version())  # for C libraries and other programs


def _unshare_descriptors(line: int) -> None:
    linux = sys.platform == "linux"
    paths = {} if linux else {file.fd: file.path for file in psutil.Process().open_files()}
    for descriptor in map(int, os.listdir("/proc/self/fd" if linux else "/dev/fd")):
        with suppress(OSError):  # the listing's own descriptor is closed by now
            mode = os.fstat(descriptor).st_mode
            if descriptor == line or stat.S_ISDIR(mode) or (stat.S_ISCHR(mode) and descriptor > 2):
                continue
            own = os.open(os.devnull, os.O_RDWR)
            if stat.S_ISREG(mode) and _is_readable(descriptor) and descriptor > 2:
                with suppress(OSError):
                    again = os.open(paths.get(descriptor, f"/proc/self/fd/{descriptor}"), os.O_RDONLY)
                    os.lseek(again, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                    os.dup2(again, own)
                    os.close(again)
            os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(own)


def _is_readable(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY


def _unshare_memory() -> None:
    """Put a private copy at the address of each shared mapping that can be written to."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/self/maps") as maps:
        mappings = [line.split(maxsplit=5) for line in maps]
    for span, rights, *_, name in mappings:
        is_device = name.startswith("/dev/") and not name.startswith(("/dev/shm/", "/dev/zero"))
        if rights != "rw-s" or is_device or name.startswith("anon_inode:"):
            continue
        start, end = (int(bound, 16) for bound in span.split("-"))
        place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
        if end - start > _MOST_COPIED_BYTES:
            libc.mprotect(*place, mmap.PROT_READ)
            continue
        # Read through the kernel, since touching a page beyond the end of a mapped file would be a crash.
        content = b""
        with suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
            content = os.pread(memory.fileno(), end - start, start)
        if not content:
            libc.mprotect(*place, mmap.PROT_READ)
            continue
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        libc.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
        ctypes.memmove(start, content, len(content))


def _refuse_collectives() -> None:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise IsolationError("it talks to the other ranks")

    for name in _COLLECTIVES:
        setattr(dist.ProcessGroup, name, refuse)
    dist.barrier = dist.distributed_c10d.barrier = lambda *_, **__: None  # type: ignore[assignment]
    dist.ProcessGroup.barrier = refuse  # type: ignore[method-assign]
