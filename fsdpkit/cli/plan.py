"""`fsdpkit plan`: say whether a model fits, and in which layout."""

import argparse
import sys
from pathlib import Path

from fsdpkit.cli.simulate import add_sandbox_argument, exit_on_signals
from fsdpkit.errors import FsdpkitError

SUMMARY = "say whether a model fits some GPUs, and choose the cheapest layout that does"
_STATUS = {"fits": 0, "tight": 0, "does-not-fit": 1, "unknown": 2}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="TARGET", help="model.py:Net, model.py:build, train.py, or a Hugging Face name"
    )
    parser.add_argument("--gpus", required=True, help="2, 2x16GiB, 8xH100 or 24GiB,12GiB")
    parser.add_argument(
        "--input", action="extend", nargs="+", default=[], help="float32[2,3,64,64] or ids=int64[8,512]"
    )
    parser.add_argument("--precision", choices=("bf16", "fp16", "fp32"), help="default: the script's, or else bf16")
    parser.add_argument("--parallelism", choices=("auto", "shard", "split", "replicate"), help="try only this")
    parser.add_argument("--format", choices=("text", "json"), default="text")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the plan, for a recipe's plan=")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with memory over the step")
    add_sandbox_argument(parser)
    parser.epilog = "A script's own arguments go after --."


def run(options: argparse.Namespace) -> int:
    from rich.console import Console

    from fsdpkit.cli import plan_json, plan_page, plan_text
    from fsdpkit.planner.search.request import ask, request_about

    given = {name: value for name in ("precision", "parallelism") if (value := getattr(options, name))}
    request = request_about(options.target, options.gpus, options.input, options.script_arguments, given)
    for path in filter(None, (options.save, options.html)):
        if path.is_dir() or not path.parent.is_dir() or path.suffix == ".py":
            raise FsdpkitError(f"Cannot write to {path}. Give a file of its own, in a folder that exists.")

    exit_on_signals()
    errors = Console(stderr=True, markup=False, highlight=False)
    with errors.status("Starting") as status:
        on_progress = status.update if errors.is_terminal else lambda text: print(text, file=sys.stderr)
        advice = ask(request, on_progress, options.allow_real_writes)
    if options.format == "json":
        print(plan_json.render(advice))
    else:
        plan_text.show(advice)
    if options.html:
        options.html.write_text(plan_page.render(advice), encoding="utf-8")
    if options.save and advice.plan:
        advice.save(options.save)
    elif options.save:
        print(f"fsdpkit: there is no plan, so {options.save} was not written.", file=sys.stderr)
    return _STATUS[advice.verdict]
