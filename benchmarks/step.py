"""Time a training step under each layout, interleaved on 2 gloo ranks. Linux only.

Usage: python benchmarks/step.py [WORKLOAD...]
"""

import json
import logging
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.multiprocessing
from layouts import LAYOUTS
from torch.distributed.tensor import DTensor
from workloads import WORKLOADS, Workload

from fsdpkit.demo.cpu_products import products_in_fp32

RANKS = 2
WARM_UP = 3
MIB = 2**20
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "KINETO_LOG_LEVEL": "6"}
# As CUDA's allocator does. Otherwise page faults fall on whichever layout runs after glibc has trimmed its heap.
KEEP_FREED_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**34), "MALLOC_MMAP_MAX_": "0"}


class Run:
    """One model under one layout. Every layout gets the same weights, batch, autocast and optimizer."""

    def __init__(self, workload: Workload, layout: str) -> None:
        torch.manual_seed(0)
        self.model = LAYOUTS[layout](workload.build(), workload.block_class)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, foreach=True)
        torch.manual_seed(dist.get_rank())
        self.batch = workload.batch()
        for _ in range(WARM_UP):
            self.step()

    def step(self) -> None:
        with torch.autocast("cpu", torch.bfloat16):
            loss = self.model(**self.batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def measure_time(workload: Workload) -> dict[str, dict[str, float]]:
    runs = {layout: Run(workload, layout) for layout in LAYOUTS}
    seconds: dict[str, list[float]] = {layout: [] for layout in runs}
    order = list(runs)
    for _ in range(workload.rounds):
        order.append(order.pop(0))  # so that no layout is always first
        for layout in order:
            dist.barrier()
            start = time.perf_counter()
            runs[layout].step()
            dist.barrier()
            seconds[layout].append(time.perf_counter() - start)
    results = {}
    for layout, run in runs.items():
        with torch.profiler.profile() as profile:
            run.step()
        low, median, high = (1000 * value for value in statistics.quantiles(seconds[layout], n=4))
        collectives = sum(event.name.startswith("c10d::") for event in profile.events())
        results[layout] = {"ms": median, "spread": (high - low) / 2, "collectives": collectives}
    return results


def measure_memory(workload: Workload) -> dict[str, dict[str, float]]:
    """What a rank holds between steps, plus the most by which a step raises its resident memory."""
    results = {}
    for layout in LAYOUTS:
        run = Run(workload, layout)
        moments = [value for state in run.optimizer.state.values() for value in state.values()]
        tensors = [t.to_local() if isinstance(t, DTensor) else t for t in (*run.model.parameters(), *moments)]
        held = sum(tensor.nbytes for tensor in tensors)
        if layout.startswith("DDP"):  # its gradient buckets
            held += sum(parameter.nbytes for parameter in run.model.parameters())
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = resident_bytes("VmRSS")
        run.step()
        results[layout] = {"MiB": (held + resident_bytes("VmHWM") - before) / MIB}
    return results


def resident_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert match
    return 1024 * int(match[1])


@products_in_fp32()
def on_rank(rank: int, folder: str, measure: Callable[[Workload], object], name: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    results = measure(WORKLOADS[name])
    if rank == 0:
        Path(folder, "results").write_text(json.dumps(results))
    dist.destroy_process_group()


def launch(measure: Callable[[Workload], object], name: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (folder, measure, name), nprocs=RANKS)
        return json.loads(Path(folder, "results").read_text())


def main() -> None:
    os.environ.update(ENVIRONMENT)
    print(f"torch {torch.__version__}, {RANKS} gloo ranks of one thread on {os.cpu_count()} CPU cores")
    for name in sys.argv[1:] or WORKLOADS:
        with patch.dict(os.environ, KEEP_FREED_MEMORY):
            times = launch(measure_time, name)
        # Freed tensors now go back to the system at once. That is slow, so it is a launch of its own.
        with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="4096"):
            memory = launch(measure_memory, name)
        print(f"\n{name}, {WORKLOADS[name].batch_description} a rank\n")
        print("| Layout | ms a step | fsdpkit is | Collectives | Peak MiB a rank |\n|---|--:|--:|--:|--:|")
        for layout, row in times.items():
            ratio = row["ms"] / times["fsdpkit"]["ms"]
            print(
                f"| {layout} | {row['ms']:.0f} ± {row['spread']:.0f} | {ratio:.2f}x | {row['collectives']} "
                f"| {memory[layout]['MiB']:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
