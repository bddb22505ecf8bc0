"""The temporary folder of one rehearsal, which is removed even if we are killed."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fsdpkit.simulator.settings import SCRATCH_VARIABLE

# The script cannot remove the folder from inside its sandbox, so a shell outside waits to do it. It gets a line when
# we are done. If we were killed it gets none, and gives the script's processes a moment to end. A script may leave
# folders that their owner cannot write to. `find` and `rm` follow no symbolic link, so both stay in our folder.
_JANITOR = r"""
read -r line || sleep 1
rm -rf -- "$1" || { find "$1" -type d -exec chmod u+rwx {} \; ; rm -rf -- "$1"; }
"""
_LONGEST_PARENT = 30  # sockets are made in the folder, and their paths may hold about 100 characters


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    parent = tempfile.gettempdir()
    is_outer_rehearsals = parent == f"{os.environ.get(SCRATCH_VARIABLE)}/tmp"  # then no other can be written to
    if len(parent) >= _LONGEST_PARENT and not is_outer_rehearsals:
        parent = "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="fsdpkit-", dir=parent)).resolve()
    janitor = subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, "fsdpkit-janitor", folder],
        env={"PATH": os.pathsep.join([os.defpath, *os.get_exec_path()])},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    try:
        yield folder
    finally:
        janitor.communicate(b"\n")
