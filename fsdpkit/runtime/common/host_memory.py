"""Hand freed RAM back to the system."""

import ctypes
import sys

# Only glibc has this, and only glibc needs it.
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_WORTH_A_WALK_BYTES = 2**20  # trimming walks the whole heap


def return_freed_memory(freed_bytes: int) -> None:
    """Shards pin the heap between the whole weights that they were cut from, which would add up to the model."""
    if _TRIM is not None and freed_bytes >= _WORTH_A_WALK_BYTES:
        _TRIM(0)
