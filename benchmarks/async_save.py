"""How long `save` and `save_async` hold up training, in alternating rounds of one run on CPU ranks.

python benchmarks/async_save.py [--ranks 2] [--width 2048] [--rounds 5] [--folder DIR]

"In the call" is the time until the call returns. "In all" adds what the steps beside the background writing take
over their usual time. On CPUs the two compete for cores, unless there are more of those than ranks.
"""

import argparse
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import fsdpkit
from fsdpkit import recipes


def timed(action):
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def measure(rank, options, folder):
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    logging.getLogger("fsdpkit").setLevel(logging.WARNING)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=options.ranks)
    model = recipes.auto().apply(nn.Sequential(*(nn.Linear(options.width, options.width) for _ in range(24))))
    optimizer, path = torch.optim.AdamW(model.parameters(), fused=True), Path(folder, "run")

    def step():
        model(torch.ones(8, options.width)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    def is_done_everywhere(future):
        dist.all_reduce(done := torch.tensor(int(future.done())), dist.ReduceOp.MIN)
        return bool(done)

    rounds = []
    for _ in range(options.rounds + 1):  # the first warms up
        step()
        blocking = timed(lambda: fsdpkit.save(path, model, optimizer))[0]
        usual = statistics.median(timed(step)[0] for _ in range(3))
        call, future = timed(lambda: fsdpkit.save_async(path, model, optimizer))
        beside = []
        while not is_done_everywhere(future):
            beside.append(timed(step)[0])
        future.result()
        rounds.append((blocking, call, call + sum(beside) - usual * len(beside), len(beside), usual))
    if rank == 0:
        size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        blocking, call, in_all, steps, usual = map(statistics.median, zip(*rounds[1:], strict=True))
        print(
            f"{size / 1e9:.2f} GB on {options.ranks} CPU ranks and {os.cpu_count()} cores, medians of {options.rounds}"
        )
        print(f"save                     {blocking:.2f} s")
        print(f"save_async, in the call  {call:.2f} s, {call / blocking:.2f} of that")
        print(f"save_async, in all       {in_all:.2f} s, {in_all / blocking:.2f} of that")
        print(f"{steps:.0f} steps of usually {usual:.2f} s ran beside the writing")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the file system to measure (default: the temporary folder)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        torch.multiprocessing.spawn(measure, (options, folder), options.ranks)


if __name__ == "__main__":
    main()
