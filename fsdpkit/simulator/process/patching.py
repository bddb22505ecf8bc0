"""Change other people's code, and fail loudly if what is to be changed is no longer there."""

import contextlib
import functools
import gc
import importlib.util
import io
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_callbacks: dict[str, list[Callable[[Any], object]]] = defaultdict(list)


def replace(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        if not hasattr(owner, name):
            raise AttributeError(f"The simulator needs {name} in {owner!r}, which this version lacks.")
        setattr(owner, name, value)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function that stands in for `owner.name`, and gets the original as its first argument."""

    def install(replacement: Callable[..., Any]) -> Callable[..., Any]:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, patched)
        return patched

    return install


@contextlib.contextmanager
def also_where_imported() -> Iterator[None]:
    """Some modules of the standard library keep functions of `os`, or `open`, under names of their own.

    What is patched in this block is replaced there too.
    """
    holders: list[Any] = [module for name, module in sys.modules.items() if name in ("tarfile", "tokenize", "bz2")]
    if sys.version_info < (3, 11):
        holders.append(importlib.import_module("pathlib")._NormalAccessor)
    before = {**vars(os), "builtin open": io.open}
    yield
    after = {**vars(os), "builtin open": io.open}
    patched = {id(function): after[name] for name, function in before.items() if after[name] is not function}
    for holder in holders:
        for name, value in list(vars(holder).items()):
            if id(value) in patched:
                setattr(holder, name, staticmethod(patched[id(value)]))


def when_imported(name: str, callback: Callable[[Any], object]) -> None:
    """Call back with a module as soon as it has run, before its importer sees it."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _callbacks[name].append(callback)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing torch makes a great many objects that all stay alive, and each collection would walk them in vain.

    No later import is treated so: by then, garbage may hold a GPU's memory, and must be found as early as it would be.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # these two calls move all objects to the oldest generation, without a walk
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _callbacks:
            return None
        callbacks = _callbacks.pop(name)  # so that the search below passes us by
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _callbacks[name] = callbacks  # a search is not yet an import
        if spec and spec.loader:

            @around(spec.loader, "exec_module")
            def run_then_call_back(exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
                with _collector_paused() if name == "torch" else contextlib.nullcontext():
                    exec_module(module)
                    for callback in _callbacks.pop(module.__name__, ()):
                        callback(module)

        return spec
