"""The process that makes a rehearsal's namespaces and view, and keeps them until its standard input ends.

It alone holds the right to mount there, and it alone still sees the real files. So it also answers `assist`.
Every rehearsal waits for it, which is why this package imports little and has no dataclasses.
"""

import marshal
import os
import select
import sys

from fsdpkit.simulator.sandbox.overlay import namespaces
from fsdpkit.simulator.sandbox.overlay.layers import likely_targets
from fsdpkit.simulator.sandbox.overlay.requests import LONGEST_REQUEST, SOCKET_FILE
from fsdpkit.simulator.sandbox.overlay.view import View


def main(scratch: str, *arguments: str) -> None:
    try:
        folder = os.getcwd()
        # Before the namespaces: in them, other users' ids cannot be told apart and nothing is automounted.
        targets = likely_targets(folder, arguments)
        namespaces.unshare()
        view = View(os.path.dirname(scratch), folder, targets)
        view.build(scratch)
    except OSError as error:
        _report(error.strerror or str(error))
        return
    if view.needs_assistance:
        _serve(view, os.path.join(scratch, SOCKET_FILE))
    else:
        _report(view.changes())
        sys.stdin.read()


def _report(answer: str | list[tuple[str, str]]) -> None:
    marshal.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()


def _serve(view: View, address: str) -> None:
    import _socket  # `socket` takes several times as long to import

    listener = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    listener.bind(address)
    listener.listen(128)
    _report(view.changes())
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection = listener._accept()[0]  # type: ignore[attr-defined]
        try:
            intent, _, path = os.fsdecode(os.read(connection, LONGEST_REQUEST)).partition(" ")
            view.prepare(path, intent)
        except OSError:
            pass  # the script's own call then fails, with the kernel's reason
        finally:
            os.close(connection)  # which is the answer
