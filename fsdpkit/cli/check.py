"""`fsdpkit check`: gather the findings, choose among them and print them."""

import argparse
import sys
from pathlib import Path

from fsdpkit.cli.simulate import add_cluster_arguments, add_sandbox_argument, exit_on_signals
from fsdpkit.errors import FsdpkitError

SUMMARY = "find device, dtype, mixed-precision and FSDP faults without a GPU"
CLEAN, FINDINGS, INCOMPLETE = 0, 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a script, a notebook or a folder")
    parser.add_argument("--format", choices=("text", "json", "github", "sarif"), default="text")
    for name, meaning in (("select", "report only this rule"), ("ignore", "do not report this rule")):
        parser.add_argument(
            f"--{name}",
            action="extend",
            type=_names,
            default=[],
            metavar="RULE",
            help=f"{meaning}; repeat it, or separate rules with commas",
        )
    dry_run = parser.add_argument_group("dry run", "The script's own arguments go after --.")
    dry_run.add_argument(
        "--run", action="store_true", help="also run the file on virtual GPUs, with its loops cut short"
    )
    add_cluster_arguments(dry_run)
    dry_run.add_argument(
        "--model", metavar="CLASS", help="drive this model instead of the script: Net or 'Net(depth=2)'"
    )
    dry_run.add_argument(
        "--input", action="extend", nargs="+", default=[], help="float32[2,3,64,64] or ids=int64[8,512]"
    )
    dry_run.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="stop the dry run after this long (default: 120)"
    )
    add_sandbox_argument(dry_run)


def run(options: argparse.Namespace) -> int:
    from fsdpkit.check.project import check_paths
    from fsdpkit.check.rules import rule_named
    from fsdpkit.check.selection import choose
    from fsdpkit.cli.check_output import FORMATS, printable, tally

    for name in (*options.select, *options.ignore):
        rule_named(name)
    _refuse_stray_options(options)
    outcome = check_paths(options.paths)
    found, summary = outcome.findings, ""
    if options.run and not outcome.problems:
        from fsdpkit.check.dry_run.rehearsal import MOST_SECONDS, Request, rehearse

        exit_on_signals()
        details = options.gpus, options.ranks, options.model, options.input, options.script_arguments
        request = Request(options.paths[0], *details, options.timeout or MOST_SECONDS, options.allow_real_writes)
        result = rehearse(request, found)
        if result.sandbox:
            print(f"note: {printable(result.sandbox)}", file=sys.stderr)
        found, summary = found + result.findings, result.summary
        outcome.problems.extend(filter(None, [result.problem]))
    findings = choose(found, options.select, options.ignore)

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    print(FORMATS[options.format](findings), end="")
    for problem in outcome.problems:
        print(f"fsdpkit: {printable(problem)}", file=sys.stderr)
    if options.format == "text":
        print(f"{summary} {tally(findings, outcome)}".strip(), file=sys.stderr)
    if outcome.problems:
        return INCOMPLETE
    return FINDINGS if any(finding.severity != "note" for finding in findings) else CLEAN


def _refuse_stray_options(options: argparse.Namespace) -> None:
    if options.run and (len(options.paths) > 1 or options.paths[0].is_dir()):
        raise FsdpkitError("--run takes one file: the script to rehearse. Check folders without --run.")
    if options.input and not options.model:
        raise FsdpkitError("--input describes the input of --model. Name the model's class too.")
    given = [
        f"--{name}".replace("_", "-")
        for name in ("gpus", "model", "timeout", "allow_real_writes")
        if getattr(options, name)
    ]
    given += ["--ranks"] * (options.ranks != 1) + ["What follows --"] * bool(options.script_arguments)
    if given and not options.run:
        raise FsdpkitError(f"{given[0]} is for the dry run. Add --run.")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
