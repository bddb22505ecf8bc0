"""`python enter.py KEEPER_PID FOLDER COMMAND...` runs a command inside a keeper's view, as nsenter(1) would.

It is a program of its own because only a process with one thread may join a user namespace, and the process that
starts a rehearsal may be a training run with many. Every rank waits for it, so it imports nothing of ours.
"""

import ctypes
import os
import sys


def main(keeper: str, folder: str, *command: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    # Joining the mount namespace also moves our root folder, to the view that is mounted on top of "/" there.
    for kind, descriptor in [(kind, os.open(f"/proc/{keeper}/ns/{kind}", os.O_RDONLY)) for kind in ("user", "mnt")]:
        is_already_ours = kind == "user" and os.path.samestat(os.fstat(descriptor), os.stat("/proc/self/ns/user"))
        if not is_already_ours and libc.setns(descriptor, 0):
            raise OSError(ctypes.get_errno(), f"setns: {os.strerror(ctypes.get_errno())}")
    os.chdir(folder)
    os.execv(command[0], command)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OSError as error:
        print(f"fsdpkit: cannot enter the sandbox: {error}", file=sys.stderr)
        sys.exit(2)
