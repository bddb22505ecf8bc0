"""GPUs as people type them, and the allocator's own arithmetic."""

import random
from itertools import pairwise

import pytest

from fsdpkit.errors import FsdpkitError
from fsdpkit.simulator.cuda.memory.allocator import CachingAllocator
from fsdpkit.simulator.hardware import GIB, MIB, lay_out, parse_gpus


@pytest.mark.parametrize(
    ("text", "gib"),
    [
        ("2", [80, 80]),
        ("2x16GiB", [16, 16]),
        (" 2 X 16 gb", [16, 16]),
        ("24GiB, 12G", [24, 12]),
        ("2 x h100", [79.2, 79.2]),
        ("A100-40GB,rtx 4090", [40, 23.6]),
        ("1x512MiB", [0.5]),
    ],
)
def test_gpus_are_read(text, gib):
    assert [gpu.memory / GIB for gpu in parse_gpus(text)] == pytest.approx(gib)


@pytest.mark.parametrize("text", ["", "2x", "x2", "0", "2x0GB", "2x16", "-1", "2,", "999999999", "16 GiB x 2"])
def test_other_words_are_refused(text):
    with pytest.raises(FsdpkitError):
        parse_gpus(text)


@pytest.mark.parametrize(
    ("gpus", "ranks", "expected"),
    [(None, 1, (2, 1)), ("4", 2, (4, 1)), ("16", 1, (16, 1)), ("64", 64, (8, 8)), ("8", 32, (8, 4)), ("1", 2, (1, 1))],
)
def test_machines_hold_eight_gpus(gpus, ranks, expected):
    cluster = lay_out(gpus, ranks)
    assert (len(cluster.gpus), cluster.machines) == expected


@pytest.mark.parametrize("seed", range(5))
def test_blocks_never_overlap_and_all_memory_comes_back(seed):
    chance, allocator, live = random.Random(seed), CachingAllocator(256 * MIB), []
    for _ in range(2000):
        if live and chance.random() < 0.45:
            allocator.free(live.pop(chance.randrange(len(live))))
        elif block := allocator.allocate(size := int(2 ** chance.uniform(0, 26)), chance.randrange(2)):
            assert block.size >= size
            live.append(block)
        assert sum(block.size for block in live) == allocator.allocated <= allocator.pinned_down
        assert allocator.pinned_down <= allocator.reserved <= 256 * MIB
    spans = sorted((block.address, block.address + block.size) for block in live)
    assert all(end <= start for (_, end), (start, _) in pairwise(spans))
    for block in live:
        allocator.free(block)
    allocator.empty_cache()
    assert (allocator.allocated, allocator.reserved) == (0, 0) and allocator.retries
