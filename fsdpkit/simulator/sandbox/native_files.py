"""See the paths that common libraries hand to C, C++ or Rust, which Python's file functions never get."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from fsdpkit.simulator.process.patching import around, replace, when_imported

Resolve = Callable[..., Any]  # from a path, and for writing `keep_contents`, to the path that the library should open


def install(for_reading: Resolve, for_writing: Resolve) -> None:
    patches = {
        "torch": _torch,
        "safetensors": _safetensors,
        "tokenizers": _tokenizers,
        "sqlite3": _sqlite,
        "pyarrow": _arrow,
        "pyarrow.parquet": _parquet,
    }
    for library, patch in patches.items():
        when_imported(library, partial(patch, for_reading, for_writing))


def _is_local_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and "://" not in os.fsdecode(source)


def _resolve_argument(owner: Any, name: str, position: int, resolve: Resolve, keyword: str = "filename") -> None:
    @around(owner, name)
    def resolved(original: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_local_path(kwargs.get(keyword)):
            kwargs[keyword] = resolve(kwargs[keyword])
        elif len(args) > position and _is_local_path(args[position]):
            args = (*args[:position], resolve(args[position]), *args[position + 1 :])
        return original(*args, **kwargs)


def _torch(for_reading: Resolve, for_writing: Resolve, torch: Any) -> None:
    _resolve_argument(torch._C.PyTorchFileWriter, "__init__", 1, for_writing)
    _resolve_argument(torch._C.PyTorchFileReader, "__init__", 1, for_reading)
    _resolve_argument(torch._C.ScriptModule, "save", 1, for_writing)
    _resolve_argument(torch._C.ScriptFunction, "save", 1, for_writing)
    _resolve_argument(torch._C, "import_ir_module", 1, for_reading)
    _resolve_argument(torch.autograd.profiler.profile, "export_chrome_trace", 1, for_writing, "path")
    _resolve_argument(torch, "from_file", 0, partial(for_writing, keep_contents=True))
    map_file = torch.UntypedStorage.from_file

    def from_file(filename: Any, shared: bool = False, *args: Any, **kwargs: Any) -> Any:
        return map_file(for_writing(filename, True) if shared else for_reading(filename), shared, *args, **kwargs)

    replace(torch.UntypedStorage, from_file=staticmethod(from_file))


def _safetensors(for_reading: Resolve, for_writing: Resolve, safetensors: Any) -> None:
    _resolve_argument(safetensors, "serialize_file", 1, for_writing)
    _resolve_argument(safetensors, "safe_open", 0, for_reading)


def _tokenizers(for_reading: Resolve, for_writing: Resolve, tokenizers: Any) -> None:
    """Transformers' Trainer saves the tokenizer with every checkpoint."""
    _resolve_argument(tokenizers.Tokenizer, "save", 1, for_writing, "path")
    _resolve_argument(tokenizers.Tokenizer, "from_file", 0, for_reading, "path")
    replace(tokenizers.Tokenizer, from_file=staticmethod(tokenizers.Tokenizer.from_file))


def _sqlite(for_reading: Resolve, for_writing: Resolve, sqlite3: Any) -> None:
    @around(sqlite3, "connect")
    def connect(original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        scheme = "file:" if kwargs.get("uri") and name.startswith("file:") else ""
        path, mark, query = name.removeprefix(scheme).partition("?") if scheme else (name, "", "")
        if path not in ("", ":memory:") and "mode=memory" not in query:
            path = for_reading(path) if "mode=ro" in query else for_writing(path, keep_contents=True)
        return original(f"{scheme}{path}{mark}{query}", *args, **kwargs)

    sqlite3.dbapi2.connect = connect


def _arrow(for_reading: Resolve, for_writing: Resolve, pyarrow: Any) -> None:
    """Hugging Face's datasets writes its caches from Python, and maps them from here."""
    _resolve_argument(pyarrow, "input_stream", 0, for_reading, "source")
    _resolve_argument(pyarrow, "output_stream", 0, for_writing, "source")

    @around(pyarrow, "memory_map")
    def memory_map(original: Any, path: Any, mode: str = "r") -> Any:
        return original(for_reading(path) if mode in ("r", "rb") else for_writing(path, keep_contents=True), mode)


def _parquet(for_reading: Resolve, for_writing: Resolve, parquet: Any) -> None:
    @around(parquet, "read_table")
    def read_table(original: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        is_file = _is_local_path(source) and kwargs.get("filesystem") is None and os.path.isfile(source)
        return original(for_reading(source) if is_file else source, *args, **kwargs)

    @around(parquet.ParquetWriter, "__init__")
    def open_writer(original: Any, writer: Any, where: Any, schema: Any, filesystem: Any = None, **kwargs: Any) -> None:
        is_file = _is_local_path(where) and getattr(filesystem, "type_name", "local") == "local"
        original(writer, for_writing(where) if is_file else where, schema, filesystem, **kwargs)
