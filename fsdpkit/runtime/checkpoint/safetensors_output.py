"""Write safetensors files a few tensors at a time. The library's writer wants all of a file's tensors in RAM at once.

A file is the length of its header in 8 bytes, the header as JSON, and then each tensor's bytes, with no gaps.
"""

import json
import os
import re
import struct
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

import safetensors.torch
import torch

from fsdpkit.errors import FsdpkitError
from fsdpkit.runtime.checkpoint.safetensors_input import INDEX_FILE, WEIGHTS_FILE

Layout = Mapping[str, torch.Tensor]  # tensors by name, of which only the shapes and dtypes count

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from a text such as "5GB" or "512MiB"."""
    if match := _SIZE.fullmatch(str(size).strip()):
        power = " KMGT".index((match[2] or " ").upper())
        if count := int(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return count
    raise FsdpkitError(f"The largest shard cannot be {size!r}. Give a number of bytes, or a size such as '5GB'.")


def in_runs(layout: Layout, most_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
    """`layout` in order, in parts of at most `most_bytes`. A larger tensor is a part by itself."""
    run: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in layout.items():
        if run and size + tensor.nbytes > most_bytes:
            yield run
            run, size = {}, 0
        run[name] = tensor
        size += tensor.nbytes
    yield run


def into_shards(layout: Layout, most_bytes: int) -> dict[str, Layout]:
    """The tensors of each file, under Hugging Face's names for the files."""
    shards = list(in_runs(layout, most_bytes))
    if len(shards) == 1:
        return {WEIGHTS_FILE: layout}
    return {f"model-{number:05}-of-{len(shards):05}.safetensors": shard for number, shard in enumerate(shards, 1)}


def index_of(shards: dict[str, Layout]) -> dict[str, bytes]:
    """The index file, where there are several shards."""
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for shard in shards.values() for tensor in shard.values())},
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }
    return {INDEX_FILE: (json.dumps(index, indent=2) + "\n").encode()} if len(shards) > 1 else {}


def in_file_order(layout: Layout) -> Layout:
    """The widest dtypes come first, so that each tensor starts at a multiple of its width and can be mapped."""
    return dict(sorted(layout.items(), key=lambda item: -item[1].element_size()))


def write_header(file: Path, layout: Layout) -> None:
    """Begin a file whose tensors will be appended in the order of `layout`."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in layout.items():
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _name_of(tensor.dtype), "shape": list(tensor.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(struct.pack("<Q", len(text)) + text)


def append_tensors(file: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    with file.open("r+b") as stream:
        stream.seek(0, os.SEEK_END)
        for tensor in tensors.values():
            if not tensor.numel():
                continue
            content = tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8).numpy()
            # Zeros become a hole, so that a rehearsal with shapes only, where all is zeros, fills no disk.
            if content[:64].any() or content.any():
                stream.write(content.data)
            else:
                stream.seek(len(content), os.SEEK_CUR)
        stream.truncate()


@cache
def _name_of(dtype: torch.dtype) -> str:
    """The library is asked, so that there is no table here to fall behind."""
    try:
        content = safetensors.torch.save({"x": torch.zeros(1, dtype=dtype, device="cpu")})
    except (KeyError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise FsdpkitError(
            f"safetensors holds no {dtype}. Write fsdpkit.full_state_dict(model) with torch.save instead."
        ) from error
    return json.loads(content[8 : 8 + struct.unpack("<Q", content[:8])[0]])["x"]["dtype"]
