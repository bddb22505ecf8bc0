"""Have the kernel hold each system call that would change a file, until we have answered it. See seccomp_unotify(2)."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import select
import struct
from collections.abc import Callable
from dataclasses import dataclass

from fsdpkit.simulator.sandbox import libc
from fsdpkit.simulator.sandbox.denial.system_calls import ATTRIBUTE_IOCTLS, CALLS, MACHINES, Effect, Operand

WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_SET_FILTER, _UNINTERRUPTED = 1, 1 << 5
_NEW_LISTENER = 1 << 3 | 1 << 2  # the second bit keeps older kernels from slowing the CPU's speculation for us
_RECEIVE, _SEND, _GO_AHEAD = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")  # id, thread, flags, call, machine, address, arguments
_RESPONSE = struct.Struct("=QqiI")  # id, result, error, flags
# The filter is a program in classic BPF, which sees the call's number, the machine and the arguments at these offsets.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _MACHINE, _ARGUMENTS = 0, 4, 16
_ALLOW, _HOLD = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, 0x7FC00000)
_CURRENT_FOLDER, _AT_NO_FOLLOW, _LONGEST_PATH = -100, 0x100, 4096

Instruction = tuple[int, int, int, int]  # the operation, how many to skip if it holds and if not, and its operand


@dataclass(frozen=True)
class Change:
    effect: Effect
    paths: tuple[str, ...]  # absolute, with links resolved as the call will resolve them
    flags: int


def hold_changes() -> int:
    """Filter this thread and the processes that it starts. Returns the descriptor on which their calls arrive."""
    if (machine := os.uname().machine) not in MACHINES:
        raise OSError(errno.ENOSYS, f"seccomp: the system calls of {machine} are not known")
    code, seccomp = MACHINES[machine]
    program = [(_LOAD, 0, 0, _MACHINE), (_IF_EQUAL, 1, 0, code), _ALLOW, (_LOAD, 0, 0, _NUMBER)]
    for number, name in _names().items():
        decision = _decision(name)
        program += [(_IF_EQUAL, 0, len(decision), number), *decision]
    program.append(_ALLOW)
    buffer = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(buffer))
    with contextlib.suppress(OSError):  # from Linux 5.19 on, a signal need not interrupt a call that we are judging
        return libc.call("syscall", seccomp, _SET_FILTER, _NEW_LISTENER | _UNINTERRUPTED, header)
    return libc.call("syscall", seccomp, _SET_FILTER, _NEW_LISTENER, header, shown_as="seccomp")


def _names() -> dict[int, str]:
    column = list(MACHINES).index(os.uname().machine)
    return {number: name for name, call in CALLS.items() if (number := call.numbers[column]) is not None}


def _decision(name: str) -> list[Instruction]:
    """Opening a file to read it, as every import does, is not held."""
    call = CALLS[name]
    if call.effect is Effect.OPEN and call.flags:
        return [(_LOAD, 0, 0, _ARGUMENTS + 8 * call.flags), (_IF_ANY_BIT, 0, 1, WRITES), _HOLD, _ALLOW]
    if name == "ioctl":
        tests = [step for request in ATTRIBUTE_IOCTLS for step in ((_IF_EQUAL, 0, 1, request), _HOLD)]
        return [(_LOAD, 0, 0, _ARGUMENTS + 8), *tests, _ALLOW]
    return [_HOLD]


def answer_calls(listener: int, judge: Callable[[Change], int | None]) -> None:
    """Until the last filtered process has ended. `judge` gives the call's errno, or None to let the kernel run it."""
    names, waiting = _names(), select.poll()
    waiting.register(listener, select.POLLIN)
    try:
        while waiting.poll()[0][1] & select.POLLIN:
            with contextlib.suppress(OSError):  # the caller may be killed at any moment
                fcntl.ioctl(listener, _RECEIVE, notification := bytearray(_NOTIFICATION.size))
                identity, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
                try:
                    error = judge(_change(names[number], thread, arguments))
                except OSError as failure:  # a call that cannot be understood is not let through
                    error = failure.errno or errno.EACCES
                response = _RESPONSE.pack(identity, 0, -(error or 0), _GO_AHEAD if error is None else 0)
                fcntl.ioctl(listener, _SEND, bytearray(response))
    finally:
        os.close(listener)


def _change(name: str, thread: int, arguments: list[int]) -> Change:
    call = CALLS[name]
    flags = 0 if call.flags is None else arguments[call.flags] & 0xFFFFFFFF
    if name == "creat":
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    elif name == "openat2":
        flags = struct.unpack("=Q", _memory(thread, arguments[2], 8))[0]
    follows = call.follows and not flags & (os.O_NOFOLLOW if call.effect is Effect.OPEN else _AT_NO_FOLLOW)
    return Change(call.effect, tuple(_path(thread, each, arguments, follows) for each in call.operands), flags)


def _path(thread: int, operand: Operand, arguments: list[int], follows: bool) -> str:
    descriptor = _CURRENT_FOLDER if operand.descriptor is None else ctypes.c_int(arguments[operand.descriptor]).value
    start = f"/proc/{thread}/cwd" if descriptor == _CURRENT_FOLDER else f"/proc/{thread}/fd/{descriptor}"
    address = 0 if operand.path is None else arguments[operand.path]
    name = os.fsdecode(_memory(thread, address, _LONGEST_PATH).partition(b"\0")[0]) if address else ""
    if not name:
        return os.path.realpath(start)
    # These names mean the process that uses them, which is not us.
    name = re.sub(r"^/(proc/(thread-)?self(?=/)|dev(?=/fd/))", f"/proc/{thread}", name)
    if name in (streams := ["/dev/stdin", "/dev/stdout", "/dev/stderr"]):
        name = f"/proc/{thread}/fd/{streams.index(name)}"
    parent, last = os.path.split(path := os.path.join(start, name))
    return os.path.realpath(path) if follows else os.path.normpath(os.path.join(os.path.realpath(parent), last))


def _memory(thread: int, address: int, size: int) -> bytes:
    descriptor = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.pread(descriptor, size, address)
    except OverflowError:
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT)) from None
    finally:
        os.close(descriptor)
