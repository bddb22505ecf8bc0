"""What the demo does: train on two ranks of this machine, and show what the recipe did."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import torch
import torch.distributed as dist
import torch.multiprocessing
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track

from fsdpkit import recipes
from fsdpkit.demo.cpu_products import products_in_fp32
from fsdpkit.demo.demo_model import CONTEXT, NextCharacter, python_reference
from fsdpkit.plan.decisions import MIB
from fsdpkit.plan.precision import Precision
from fsdpkit.runtime.description import describe

RANKS = 2
BATCH = 16
MOST_SECONDS = 60
REPORTS = 10


def run_demo(steps: int) -> int:
    gpus = min(RANKS, torch.cuda.device_count())
    where = ["CPUs", "one GPU", "two GPUs"][gpus]
    print(f"Starting {RANKS} ranks on {where}...", file=sys.stderr)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_on_rank, (Path(folder, "store").as_uri(), gpus, steps), nprocs=RANKS)
        except (
            torch.multiprocessing.ProcessRaisedException,
            torch.multiprocessing.ProcessExitedException,
        ) as error:
            print(f"The demo could not run: {error}", file=sys.stderr)
            return 2
    return 0


@products_in_fp32()
def _on_rank(rank: int, store: str, gpus: int, steps: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    torch.set_num_threads(max(1, min(4, (os.cpu_count() or 1) // RANKS)))
    # NCCL refuses two ranks on one GPU.
    dist.init_process_group("nccl" if gpus == RANKS else "gloo", store, rank=rank, world_size=RANKS)
    logging.getLogger("fsdpkit").setLevel(logging.WARNING)  # the description is a result here

    def show(line: object = "") -> None:
        if rank == 0:
            print(line, flush=True)

    torch.manual_seed(rank)
    precision: Precision = "fp16" if gpus and not torch.cuda.is_bf16_supported(including_emulation=False) else "bf16"
    # Units far smaller than the default, so that a model this small has several.
    model = recipes.transformer(precision=precision, unit_bytes=2 * MIB).apply(NextCharacter())
    show(f"model = recipes.transformer(precision={precision!r}, unit_bytes=2 * 2**20).apply(NextCharacter())\n")
    show(describe(model))
    show("\nLearning to predict the next character of Python's language reference:\n")

    losses: list[float] = []
    reported = 0
    progress = Console(stderr=True)
    hidden = rank != 0 or not (progress.is_terminal and sys.stdout.isatty())
    start = time.perf_counter()
    for loss in track(_train(model, steps), "Training", steps, console=progress, transient=True, disable=hidden):
        losses.append(loss)
        if len(losses) == 1 or len(losses) % max(1, steps // REPORTS) == 0:
            recent, reported = mean(losses[reported:]), len(losses)
            show(f"  step {len(losses):4}  loss {recent:5.2f}  {'#' * round(8 * recent)}")
    seconds = time.perf_counter() - start
    show(f"\nThe loss went from {losses[0]:.2f} to {mean(losses[-5:]):.2f} in {len(losses)} steps and {seconds:.0f} s.")

    sample = model.eval().generate(torch.tensor([list(b"The function ")]), length=70)
    show(f"It writes: {bytes(sample[0].tolist()).decode()!r}")
    dist.destroy_process_group()


def _train(model: NextCharacter, steps: int) -> Iterator[float]:
    """An ordinary training loop. Yields each step's loss, averaged over the ranks."""
    description = describe(model)
    device = description.device
    windows = python_reference().to(device).unfold(0, CONTEXT + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=True)
    scaler = torch.amp.GradScaler(device.type, enabled=description.precision == "fp16")
    deadline = time.perf_counter() + MOST_SECONDS
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (BATCH,))]
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        shared = torch.tensor([loss.item() / RANKS, time.perf_counter() > deadline], device=device)
        dist.all_reduce(shared)
        yield shared[0].item()
        if shared[1]:
            return
