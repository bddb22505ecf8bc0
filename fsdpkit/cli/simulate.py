"""`fsdpkit simulate`: run an unchanged CUDA script on virtual GPUs."""

import argparse
import signal
import sys
from pathlib import Path

from fsdpkit.errors import FsdpkitError

SUMMARY = "run an unchanged CUDA script on virtual GPUs, with CUDA's errors and its memory"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", type=Path, metavar="SCRIPT", help="its own arguments go after --")
    add_cluster_arguments(parser)
    parser.add_argument("--shapes-only", action="store_true", help="skip the arithmetic, so that any size runs")
    parser.add_argument("--steps", type=int, metavar="N", help="stop after N optimizer steps")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="give up after this long")
    parser.add_argument("--report", type=Path, metavar="FILE", help="write each GPU's peak memory as JSON")
    add_sandbox_argument(parser)
    parser.epilog = "The script's writes are thrown away. This guards against accidents, not against hostile code."


def add_cluster_arguments(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--gpus", help="2, 2x16GiB, 8xH100 or 24GiB,12GiB (default: 80 GiB each, one a rank, at least 2)"
    )
    parser.add_argument("--ranks", type=int, default=1, metavar="N", help="start N processes, as torchrun would")


def add_sandbox_argument(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--allow-real-writes",
        action="store_true",
        help="start even where the operating system has no sandbox, so that other programs can change your files",
    )


def exit_on_signals() -> None:
    """So that the simulated processes are killed on the way out."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))


def run(options: argparse.Namespace) -> int:
    import json

    from fsdpkit.cli import simulate_report
    from fsdpkit.simulator.hardware import lay_out
    from fsdpkit.simulator.launch import simulate
    from fsdpkit.simulator.settings import Simulation

    if not options.script.is_file():
        raise FsdpkitError(f"There is no script at {options.script}. Give the path of a Python file.")
    for name in ("steps", "timeout"):
        if (limit := getattr(options, name)) is not None and not limit > 0:
            raise FsdpkitError(f"--{name} must be above 0, not {limit}.")
    if options.report:
        _check_report_path(options.report, options.script)
    limits = options.shapes_only, options.steps, options.timeout
    simulation = Simulation(lay_out(options.gpus, options.ranks), *limits, allow_real_writes=options.allow_real_writes)
    exit_on_signals()
    outcome = simulate(simulation, [str(options.script.absolute()), *options.script_arguments])
    simulate_report.show(simulation, outcome)
    if options.report:
        try:
            options.report.write_text(json.dumps(simulate_report.as_json(outcome), indent=2) + "\n")
        except OSError as error:
            raise FsdpkitError(f"Cannot write the report to {options.report}: {error.strerror}.") from None
    return outcome.exit_status


def _check_report_path(report: Path, script: Path) -> None:
    if report.is_dir() or not report.parent.is_dir():
        raise FsdpkitError(f"Cannot write the report to {report}. Give the name of a file in a folder that exists.")
    if report.suffix == ".py" or (report.exists() and report.samefile(script)):
        raise FsdpkitError(
            f"The report would overwrite {report}. Give --report a file of its own, such as memory.json."
        )
