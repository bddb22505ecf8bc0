"""`fsdpkit export`: turn a checkpoint into weights for the plain model."""

import argparse
from pathlib import Path

SUMMARY = "write a checkpoint's weights as safetensors, with no GPU and without the model's code"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="a folder that fsdpkit.save() wrote")
    parser.add_argument("output", type=Path, help="a .safetensors file, or a folder for from_pretrained")
    parser.add_argument("--part", default="model", help="the keyword that a module was saved under (default: model)")


def run(options: argparse.Namespace) -> int:
    from fsdpkit.runtime.checkpoint.export import export_checkpoint

    print(export_checkpoint(options.checkpoint, options.output, options.part))
    return 0
