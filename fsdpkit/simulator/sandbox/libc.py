"""Call the Linux functions that Python's `os` lacks."""

import ctypes
import os

_LIBRARY = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: str | bytes | int | None, shown_as: str = "") -> int:
    """Call a function of the C library, and raise OSError if it fails. Pass a struct as its bytes."""
    # `syscall` and `prctl` read whole registers, of which a plain int would fill only half.
    words = [ctypes.c_long(each or 0) if not isinstance(each, str | bytes) else os.fsencode(each) for each in arguments]
    result = getattr(_LIBRARY, name)(*words)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{shown_as or name}: {os.strerror(code)}")
    return result
