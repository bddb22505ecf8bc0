"""`fsdpkit demo`: its arguments."""

import argparse

SUMMARY = "train a small model on two ranks (GPUs if present, else CPUs), find a fault and make a plan"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive, default=200, help="at most this many steps (default: 200)")


def run(options: argparse.Namespace) -> int:
    from fsdpkit.cli.demo_tools import show_check, show_plan
    from fsdpkit.demo.training import run_demo

    if status := run_demo(options.steps):
        return status
    show_check()
    show_plan()
    return 0


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
