"""Make the replacing of Lightning's checkpoint file atomic.

Lightning writes to the machine's temporary folder and then moves the file. If the checkpoint is on another file
system, as on a cluster, that move is a copy over the earlier one: a kill destroys it, and two jobs interleave.
"""

from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import fsspec  # type: ignore[import-untyped]
import torch

from fsdpkit.runtime.checkpoint.plain_files import write_file


def save_atomically(checkpoint_io: Any, package: ModuleType) -> None:
    """Change Lightning's default plugin, also inside an `AsyncCheckpointIO`. A user's own plugin is left as it is."""
    while getattr(checkpoint_io, "checkpoint_io", None) is not None:
        checkpoint_io = checkpoint_io.checkpoint_io
    if type(checkpoint_io) is package.plugins.TorchCheckpointIO:
        checkpoint_io.save_checkpoint = partial(_save, type(checkpoint_io))


def _save(stock: type, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
    file_system, name = fsspec.core.url_to_fs(str(path))
    if isinstance(file_system, fsspec.get_filesystem_class("file")) and storage_options is None:
        write_file(Path(name), partial(_write, checkpoint))
    else:  # an object store shows an upload only when it is whole
        stock().save_checkpoint(checkpoint, path, storage_options)


def _write(checkpoint: dict[str, Any], file: Path) -> None:
    with file.open("wb") as stream:
        torch.save(checkpoint, stream)
