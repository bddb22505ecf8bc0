"""Random programs train as they do in one process, or are refused. `programs/` has what they are made of."""

from collections import Counter

import pytest
import torch.distributed as dist

from fsdpkit.runtime.distributed.ranks import default_device, join_ranks
from tests.runtime.programs.program import check, draw

ON_CPUS, ON_VIRTUAL_GPUS = pytest.mark.ranks(3), pytest.mark.virtual_gpus(6, ranks=3)


def blocks(place, first, last, size, *marks):
    starts = range(first, last, size)
    return [
        pytest.param(range(start, start + size), marks=[place, *marks], id=f"{place.name}-{start}") for start in starts
    ]


@pytest.mark.parametrize(
    "seeds",
    [
        *blocks(ON_CPUS, 0, 100, 50),
        *blocks(ON_VIRTUAL_GPUS, 100, 125, 25),
        *blocks(ON_CPUS, 1000, 4000, 100, pytest.mark.slow),
        *blocks(ON_VIRTUAL_GPUS, 4000, 4500, 50, pytest.mark.slow),
    ],
)
def test_random_programs(seeds):
    join_ranks(default_device(), cpu_offload=True)
    outcomes = Counter()
    for program in map(draw, seeds):
        try:
            outcomes[check(program).partition(":")[0]] += 1
        except Exception as error:
            raise AssertionError(f"In the program {program}") from error
    if dist.get_rank() == 0:
        print(dict(outcomes))
    assert outcomes["refused"] <= 0.04 * len(seeds) + 1 and outcomes["same"] >= 0.75 * len(seeds)
