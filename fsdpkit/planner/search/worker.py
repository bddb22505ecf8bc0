"""The simulated process that answers a request."""

import gc
import pickle
import sys
import threading
from dataclasses import replace
from pathlib import Path

from fsdpkit.errors import FsdpkitError
from fsdpkit.planner.search import capture, serialization, targets
from fsdpkit.planner.search.advice import advise
from fsdpkit.planner.search.request import Request
from fsdpkit.planner.search.workload import Workload
from fsdpkit.simulator.process import ending, link, sites


def answer(request: Request, workload: Workload) -> None:
    def search() -> None:
        try:
            preferences = replace(workload.preferences, **request.options)
            link.tell("observation", advise(request, replace(workload, preferences=preferences), _progress))
        except FsdpkitError as error:
            link.tell("observation", FsdpkitError(str(error)))
        except Exception as error:
            ending.fail(error)

    gc.freeze()  # or each collection during the trials would walk all that has been imported
    # A thread of its own has none of the autocast, grad mode and other modes that a script is in the middle of.
    (thread := threading.Thread(target=search)).start()
    thread.join()
    threading.Event().wait()  # the asker ends us, and the script does not go on


def _progress(text: str) -> None:
    link.tell("observation", text)


def main() -> None:
    request: Request = pickle.loads(Path(sys.argv[1]).read_bytes())
    sys.path[:0] = request.search_path
    sites.stop_looking()
    _progress("Building the model")
    try:
        if request.shipped:
            answer(request, serialization.unpack(request.shipped))
        elif targets.is_script(request.target):
            capture.run_to_first_step(request.target, request.arguments, lambda workload: answer(request, workload))
        else:
            answer(request, targets.load(request.target, request.inputs))
    except FsdpkitError as error:
        link.tell("observation", FsdpkitError(str(error)))


if __name__ == "__main__":
    main()
