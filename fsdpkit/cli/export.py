"""`fsdpkit export`: turn a checkpoint into weights for the plain model."""

import argparse

SUMMARY = "write a checkpoint's weights as safetensors, with no GPU and without the model's code"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a folder that fsdpkit.save() wrote")
    parser.add_argument("output", help="a .safetensors file, or a folder for from_pretrained")
    parser.add_argument("--part", default="model", help="the keyword that a module was saved under (default: model)")
    parser.add_argument("--max-shard-size", metavar="SIZE", help="the largest file in a folder (default: 5GB)")


def run(options: argparse.Namespace) -> int:
    from fsdpkit.runtime.checkpoint.export import MAX_SHARD_SIZE, export_checkpoint

    print(export_checkpoint(options.checkpoint, options.output, options.part, options.max_shard_size or MAX_SHARD_SIZE))
    return 0
