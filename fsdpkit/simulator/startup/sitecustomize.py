"""Python imports this before a simulated script, and before every Python that the script starts."""

import os
import runpy
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec

sys.path[:] = [path for path in sys.path if os.path.abspath(path) != os.path.dirname(os.path.abspath(__file__))]
if (hidden := PathFinder.find_spec("sitecustomize")) and hidden.origin:
    runpy.run_path(hidden.origin, run_name="sitecustomize")

# A Python that has no fsdpkit, or was not handed the simulation, is just another program inside the sandbox.
# The launched processes lead a session each, and must never run without their GPUs.
if os.getsid(0) == os.getpid() or ("FSDPKIT_SIMULATION" in os.environ and find_spec("fsdpkit")):
    try:
        from fsdpkit.simulator.process.boot import boot

        boot()
    except Exception as error:
        # Python would print the error and run the script anyway.
        print(f"fsdpkit: the simulator cannot start in {sys.executable}: {error!r}", file=sys.stderr)
        os._exit(2)
