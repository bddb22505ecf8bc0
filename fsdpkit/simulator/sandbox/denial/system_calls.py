"""The Linux system calls that change a file by its name or its descriptor, and where their arguments are."""

from dataclasses import dataclass
from enum import Enum


class Effect(Enum):
    OPEN = "open"
    MAKE = "make"  # a folder, a symbolic link or a special file
    REMOVE = "remove"
    RENAME = "rename"
    LINK = "link"
    ALTER = "alter"  # the size, the mode, the owner, the times or the attributes


@dataclass(frozen=True)
class Operand:
    """Positions among the arguments. Without a path, the descriptor is the file itself."""

    descriptor: int | None
    path: int | None


@dataclass(frozen=True)
class SystemCall:
    numbers: tuple[int | None, int | None]  # on x86-64 and on AArch64, which has only the newer calls
    effect: Effect
    operands: tuple[Operand, ...]
    follows: bool = False  # a symbolic link at the end of the path
    flags: int | None = None  # the position of its flags


# The names that `os.uname` gives, in the order of `numbers`, with the kernel's code and the number of `seccomp`.
MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
ATTRIBUTE_IOCTLS = (0x40086602, 0x401C5820)  # FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR, which chattr(1) uses

_PATH, _AT, _FILE = (Operand(None, 0),), (Operand(0, 1),), (Operand(0, None),)
_TWO_PATHS, _TWO_AT = (*_PATH, Operand(None, 1)), (*_AT, Operand(2, 3))

CALLS = {
    "open": SystemCall((2, None), Effect.OPEN, _PATH, follows=True, flags=1),
    "openat": SystemCall((257, 56), Effect.OPEN, _AT, follows=True, flags=2),
    "openat2": SystemCall((437, 437), Effect.OPEN, _AT, follows=True),
    "creat": SystemCall((85, None), Effect.OPEN, _PATH, follows=True),
    "mkdir": SystemCall((83, None), Effect.MAKE, _PATH),
    "mkdirat": SystemCall((258, 34), Effect.MAKE, _AT),
    "mknod": SystemCall((133, None), Effect.MAKE, _PATH),
    "mknodat": SystemCall((259, 33), Effect.MAKE, _AT),
    "symlink": SystemCall((88, None), Effect.MAKE, (Operand(None, 1),)),
    "symlinkat": SystemCall((266, 36), Effect.MAKE, (Operand(1, 2),)),
    "rmdir": SystemCall((84, None), Effect.REMOVE, _PATH),
    "unlink": SystemCall((87, None), Effect.REMOVE, _PATH),
    "unlinkat": SystemCall((263, 35), Effect.REMOVE, _AT),
    "rename": SystemCall((82, None), Effect.RENAME, _TWO_PATHS),
    "renameat": SystemCall((264, 38), Effect.RENAME, _TWO_AT),
    "renameat2": SystemCall((316, 276), Effect.RENAME, _TWO_AT, flags=4),
    "link": SystemCall((86, None), Effect.LINK, _TWO_PATHS),
    "linkat": SystemCall((265, 37), Effect.LINK, _TWO_AT),
    "truncate": SystemCall((76, 45), Effect.ALTER, _PATH, follows=True),
    "chmod": SystemCall((90, None), Effect.ALTER, _PATH, follows=True),
    "fchmod": SystemCall((91, 52), Effect.ALTER, _FILE),
    "fchmodat": SystemCall((268, 53), Effect.ALTER, _AT, follows=True),
    "fchmodat2": SystemCall((452, 452), Effect.ALTER, _AT, follows=True, flags=3),
    "chown": SystemCall((92, None), Effect.ALTER, _PATH, follows=True),
    "lchown": SystemCall((94, None), Effect.ALTER, _PATH),
    "fchown": SystemCall((93, 55), Effect.ALTER, _FILE),
    "fchownat": SystemCall((260, 54), Effect.ALTER, _AT, follows=True, flags=4),
    "utime": SystemCall((132, None), Effect.ALTER, _PATH, follows=True),
    "utimes": SystemCall((235, None), Effect.ALTER, _PATH, follows=True),
    "futimesat": SystemCall((261, None), Effect.ALTER, _AT, follows=True),
    "utimensat": SystemCall((280, 88), Effect.ALTER, _AT, follows=True, flags=3),
    "setxattr": SystemCall((188, 5), Effect.ALTER, _PATH, follows=True),
    "lsetxattr": SystemCall((189, 6), Effect.ALTER, _PATH),
    "fsetxattr": SystemCall((190, 7), Effect.ALTER, _FILE),
    "setxattrat": SystemCall((463, 463), Effect.ALTER, _AT, follows=True, flags=2),
    "removexattr": SystemCall((197, 14), Effect.ALTER, _PATH, follows=True),
    "lremovexattr": SystemCall((198, 15), Effect.ALTER, _PATH),
    "fremovexattr": SystemCall((199, 16), Effect.ALTER, _FILE),
    "removexattrat": SystemCall((466, 466), Effect.ALTER, _AT, follows=True, flags=2),
    "file_setattr": SystemCall((469, 469), Effect.ALTER, _AT, follows=True, flags=4),
    "ioctl": SystemCall((16, 29), Effect.ALTER, _FILE),  # only with ATTRIBUTE_IOCTLS
}
