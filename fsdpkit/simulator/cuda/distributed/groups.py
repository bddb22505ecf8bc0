"""Process groups that open no port. torch's own bookkeeping stays, over a backend that `collectives` stands in for."""

import itertools
import os
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qs, urlparse

import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import distributed_c10d as c10d

from fsdpkit.simulator.collective_matcher import StoreChange, Wait
from fsdpkit.simulator.process import link
from fsdpkit.simulator.process.ending import PROCESS
from fsdpkit.simulator.process.link import SIMULATION
from fsdpkit.simulator.process.patching import around, replace
from fsdpkit.simulator.process.sites import user_stack

_BACKEND = "virtual"
_thread = threading.local()
_generations = itertools.count()
_stores: list["Store"] = []  # C++ does not keep their Python side alive


def ask(name: str, *arguments: Any) -> Any:
    _join_from_this_thread()
    return link.ask(name, *arguments)


def tell(name: str, *arguments: Any) -> None:
    _join_from_this_thread()
    link.tell(name, *arguments)


def _join_from_this_thread() -> None:
    if not hasattr(_thread, "joined"):
        _thread.joined = True
        link.tell("join", PROCESS.rank, ())


class Store(dist.Store):
    """Keys kept by the supervisor, which so knows who waits for one."""

    def __init__(self) -> None:
        super().__init__()
        self._prefix = f"{next(_generations)}/"
        _stores.append(self)

    def _change(self, key: str, change: StoreChange) -> bytes | None:
        return ask("change_key", self._prefix + key, change, Wait(f"the store, for {key!r}", user_stack()))

    def _read(self, keys: Sequence[str]) -> list[bytes]:
        names = ", ".join(repr(key.rpartition("//")[2]) for key in keys)  # without a process group's prefix
        return ask("read_keys", [self._prefix + key for key in keys], Wait(f"the store, for {names}", user_stack()))

    def set(self, key: str, value: Any) -> None:
        self._change(key, StoreChange("set", _as_bytes(value)))

    def get(self, key: str) -> bytes:
        return self._read([key])[0]

    def add(self, key: str, value: int) -> int:
        # The last rank that runs also counts for those that it stands in for.
        ranks = range(dist.get_world_size() if dist.is_initialized() else 0)
        absent = [rank for rank in ranks if not SIMULATION.runs(rank)]
        times = 1 + len(absent) * (absent[:1] == [(PROCESS.rank or 0) + 1])
        return int(self._change(key, StoreChange("add", b"%d" % (value * times))) or 0)

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> bytes:
        change = StoreChange("compare_set", _as_bytes(desired_value), _as_bytes(expected_value))
        return self._change(key, change) or change.expected

    def delete_key(self, key: str) -> bool:
        existed = self.check([key])
        self._change(key, StoreChange("delete"))
        return existed

    deleteKey = delete_key  # the name that C++ looks for, as when a prefixed store passes the call on

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._change(key, StoreChange("look")) is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._read(keys)


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


def _rendezvous(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Any:
    """Asks for what the real one asks for, and reaches for no host or file."""
    address = urlparse(url)
    given = {name: int(values[0]) for name, values in parse_qs(address.query).items() if values[0].isdecimal()}
    given |= {name: value for name, value in (("rank", rank), ("world_size", world_size)) if value != -1}
    needed = [name.upper() for name in ("rank", "world_size") if name not in given]
    for variable in [*needed, "MASTER_ADDR", "MASTER_PORT"] if address.scheme == "env" else needed:
        if not os.environ.get(variable):
            raise ValueError(
                f"Error initializing torch.distributed using {address.scheme}:// rendezvous: environment variable "
                f"{variable} expected, but not set. If torchrun starts this script, pass --ranks."
            )
    yield Store(), *(given[name] if name in given else int(os.environ[name.upper()]) for name in ("rank", "world_size"))


def is_nccl(group: dist.ProcessGroup) -> bool:
    return "cuda:nccl" in c10d._world.pg_backend_config[group]


def takes_cpu_tensors(group: dist.ProcessGroup) -> bool:
    return "cpu:" in c10d._world.pg_backend_config[group]


def _split_group(parent_pg: Any = None, split_ranks: Any = (), *_: Any, group_desc: Any = None, **__: Any) -> Any:
    """NCCL's shortcut for new groups, which device meshes take once a group is bound to a GPU."""
    ranks = dist.get_process_group_ranks(parent_pg)
    own = next(([ranks[i] for i in part] for part in split_ranks if dist.get_rank(parent_pg) in part), None)
    return own and dist.new_group(own, use_local_synchronization=True, group_desc=group_desc)


class _NcclOptions:
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.config = type("Config", (), {})()


def install() -> None:
    dist.Backend.register_backend(
        _BACKEND,
        lambda options, _: FakeProcessGroup._create_internal(options.group_rank, options.group_size),
        extended_api=True,
        devices=["cpu", "cuda"],
    )
    replace(c10d, rendezvous=_rendezvous, is_nccl_available=lambda: True, default_pg_nccl_timeout=timedelta(minutes=10))
    for module in (c10d, dist, dist.device_mesh):
        replace(module, split_group=_split_group)
    replace(dist, is_nccl_available=lambda: True)
    if not hasattr(dist, "ProcessGroupNCCL"):
        vars(c10d)["ProcessGroupNCCL"] = vars(dist)["ProcessGroupNCCL"] = type("NCCL", (), {"Options": _NcclOptions})

    @around(c10d, "_new_process_group_helper")
    def new_group(
        original: Any, size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        config = c10d.BackendConfig(dist.Backend(backend))
        kinds = [kind for kind in config.get_device_backend_map() if kind in ("cpu", "cuda")]
        kwargs["backend_options"] = None
        group, store = original(size, rank, ranks, ",".join(f"{k}:{_BACKEND}" for k in kinds), *args, **kwargs)
        if store is not None:  # None on ranks that are left out
            group._set_default_backend(dist.ProcessGroup.BackendType.CUSTOM)
            c10d._world.pg_map[group], c10d._world.pg_backend_config[group] = (backend, store), str(config)
        if not ranks:
            PROCESS.rank = rank
            running = tuple(filter(SIMULATION.runs, range(size)))
            link.tell("join", rank, running)
            ask("exchange", "start", running, Wait(f"init_process_group of {size} ranks", user_stack()), running)
        return group, store
