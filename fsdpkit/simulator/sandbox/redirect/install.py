"""Redirect what a simulated Python writes, and keep downloads and imports working in spite of that."""

import os
from importlib.machinery import SourceFileLoader
from typing import Any

from fsdpkit.simulator.process import link
from fsdpkit.simulator.process.patching import around, when_imported
from fsdpkit.simulator.sandbox import native_files
from fsdpkit.simulator.sandbox.redirect import file_calls
from fsdpkit.simulator.settings import BYTECODE_FOLDER


def install() -> None:
    file_calls.install()
    native_files.install(file_calls.for_reading, file_calls.for_writing)
    around(SourceFileLoader, "set_data")(_write_bytecode)
    when_imported("huggingface_hub.file_download", lambda module: around(module, "hf_hub_download")(_download))
    when_imported("torch.hub", lambda hub: around(hub, "_get_cache_or_reload")(_download))


def _write_bytecode(original: Any, loader: Any, path: str, *args: Any, **kwargs: Any) -> None:
    """`import` does not go through `os`. The libraries' share of this is copied to its real place at the end."""
    original(loader, f"{link.SCRATCH}/{BYTECODE_FOLDER}{os.path.realpath(path)}", *args, **kwargs)


def _download(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A tokenizer is read from Rust and a repository by `import`, so the download must reach the real cache at once."""
    path = original(*args, **kwargs)
    if isinstance(path, str) and file_calls.for_reading(path).startswith(f"{link.SCRATCH}/"):
        link.ask("downloaded")
    return path
