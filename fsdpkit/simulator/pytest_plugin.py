"""pytest's side of virtual GPUs: the `virtual_gpus` marker and the `simulate` fixture.

A marked test runs in simulated processes, each a pytest session of its own, so that fixtures work as usual.
The processes serve one test after another, since importing torch takes longer than most tests.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from fsdpkit.simulator.settings import is_simulated

if TYPE_CHECKING:
    from fsdpkit.simulator.launch import Job
    from fsdpkit.simulator.outcome import Outcome
    from fsdpkit.simulator.settings import Simulation

MARKER = "virtual_gpus"
_MOST_IDLE_SESSIONS = 3
_SESSIONS = pytest.StashKey[dict[Any, tuple[contextlib.ExitStack, "Job"]]]()


def _simulation(
    config: pytest.Config, /, gpus: str | int | None = None, ranks: int = 1, **options: Any
) -> "Simulation":
    # Imported late: every pytest run in this environment loads this plugin.
    from fsdpkit.simulator.hardware import lay_out
    from fsdpkit.simulator.settings import Simulation

    options.setdefault("allow_real_writes", config.getoption("fsdpkit_allow_real_writes"))
    return Simulation(lay_out(None if gpus is None else str(gpus), ranks), **options)


@pytest.fixture
def simulate(pytestconfig: pytest.Config) -> Callable[..., "Outcome"]:
    """`simulate(script, *arguments, gpus=, ranks=, shapes_only=, steps=, timeout=)`, as the command does."""
    from fsdpkit.simulator import launch

    def run(script: Any, *arguments: Any, **options: Any) -> "Outcome":
        return launch.simulate(_simulation(pytestconfig, **options), [os.path.abspath(script), *map(str, arguments)])

    return run


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = "run tests on virtual GPUs even where the operating system cannot keep them from changing files"
    parser.addoption("--fsdpkit-allow-real-writes", action="store_true", help=meaning)


def pytest_configure(config: pytest.Config) -> None:
    usage = f"{MARKER}(gpus=2, ranks=1, shapes_only=False, timeout=None): run the test on virtual GPUs"
    config.addinivalue_line("markers", usage)
    config.stash[_SESSIONS] = {}


def pytest_unconfigure(config: pytest.Config) -> None:
    for stack, _ in config.stash.get(_SESSIONS, {}).values():
        stack.close()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    marker = item.get_closest_marker(MARKER)
    if marker is None or is_simulated():
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reports: list[pytest.TestReport] = []
    call = pytest.CallInfo.from_call(
        lambda: reports.extend(_run(item, _simulation(item.config, *marker.args, **marker.kwargs))),
        "call",
        KeyboardInterrupt,
    )
    for report in reports or [pytest.TestReport.from_item_and_call(item, call)]:
        item.ihook.pytest_runtest_logreport(report=report)
    item.session._setupstate.teardown_exact(nextitem)  # what the test before left standing for this one
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def _run(item: pytest.Item, simulation: "Simulation") -> Iterator[pytest.TestReport]:
    from fsdpkit.simulator.launch import started

    config, sessions = item.config, item.config.stash[_SESSIONS]
    if simulation not in sessions:
        if len(sessions) >= _MOST_IDLE_SESSIONS:
            sessions.pop(next(iter(sessions)))[0].close()
        stack = contextlib.ExitStack()
        worker = ["-m", "fsdpkit.simulator.pytest_worker", *config.invocation_params.args]
        sessions[simulation] = stack, stack.enter_context(started(simulation, worker, config.invocation_params.dir))
    stack, job = sessions.pop(simulation)
    with stack:
        answers = _answers(job, simulation, (str(item.path), item.nodeid))
        by_rank = [[config.hook.pytest_report_from_serializable(config=config, data=d) for d in a] for a in answers]
        failed = [reports for reports in by_rank if any(report.failed for report in reports)]
        if not failed or simulation.running_ranks == 1:  # after a failure, other ranks may wait in a collective
            sessions[simulation] = stack.pop_all(), job
    yield from (failed or by_rank)[0]


def _answers(job: "Job", simulation: "Simulation", test: tuple[str, str]) -> Sequence[list[dict[str, Any]]]:
    """Each rank's reports, or those that have come by the first failure."""
    deadline = time.monotonic() + (simulation.timeout or float("inf"))
    answers = job.hand_out(test)
    while len(answers) < simulation.running_ranks:
        if any(report["outcome"] == "failed" for reports in answers for report in reports):
            break
        if job.is_over():
            failure = job.outcome().failure
            details = [failure.traceback, failure.message, *map(str, failure.clues)] if failure else ["It ended."]
            pytest.fail("\n".join(["The simulation did not finish the test.", *filter(None, details)]), pytrace=False)
        if time.monotonic() > deadline:
            pytest.fail(f"The test did not finish in {simulation.timeout} seconds.", pytrace=False)
    return answers
