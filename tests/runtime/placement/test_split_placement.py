"""Automatic placement, which needs no GPU, and the split's example scripts."""

import itertools
import random
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from fsdpkit import FsdpkitError, recipes
from fsdpkit.planner.split.costs import Load, Part
from fsdpkit.planner.split.plan import plan_split
from fsdpkit.planner.split.search import SAME_PEAK, search
from fsdpkit.structure.holders import stage_of
from tests.models import CASES, StemAndPairs, UNet3d, feed_forward


def plan(model, capacities=(1, 1), **options):
    return plan_split(model, recipes.auto(parallelism="split", **options), "bf16", "test", capacities)


def stages_of(model, paths, *args, **options):
    placement = dict(plan(model, *args, **options).placement)
    return [stage_of(str(path), placement) for path in paths]


def test_unequal_gpus_get_unequal_shares():
    model = nn.Sequential(*(feed_forward(8) for _ in range(8)))
    assert stages_of(model, range(8), (24, 8)) == [0] * 6 + [1] * 2
    assert stages_of(model, range(8), (8, 16, 8)) == [0, 0, 1, 1, 1, 1, 2, 2]


def test_a_dominant_block_is_cut_unless_it_is_named():
    model = nn.Sequential(feed_forward(2), feed_forward(64), feed_forward(2))
    assert stages_of(model, ["1.0", "1.2"]) == [0, 1]
    assert len(set(stages_of(model, ["1.0", "1.2"], blocks="1"))) == 1


def test_activations_move_the_cut():
    model = nn.Sequential(*(nn.Conv2d(4, 4, 3, stride=1 + (n == 1), padding=1) for n in range(8)))
    assert stages_of(model, range(8)).count(0) == 4
    assert stages_of(model, range(8), example=torch.empty(64, 4, 512, 512, device="meta")).count(0) < 4


def test_a_model_that_keeps_tensors_in_lists_is_traced():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model.anchors = {"small": [torch.ones(3)]}
    assert "activations are included" in " ".join(plan(model, example=torch.ones(2, 4)).reasons)


def test_of_equal_cuts_the_narrowest_is_taken():
    widths = [512, 512, 4, 2, 4, 512, 512]
    model = nn.Sequential(*(nn.Linear(a, b, bias=False) for a, b in itertools.pairwise(widths)))
    assert stages_of(model, range(6), example=torch.empty(2, 512)) == [0, 0, 0, 1, 1, 1]


def test_a_tied_head_returns_to_the_first_gpu():
    paths = ["bert.embeddings.word_embeddings", "bert.encoder.layer.1.output.dense", "cls.predictions.decoder"]
    assert stages_of(CASES["bert_huge_vocabulary"].build(), paths) == [0, 1, 0]


def test_planning_changes_neither_the_model_nor_the_random_state():
    model, example = StemAndPairs(), torch.randn(2, 3, 8, 8)
    state, generator = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    assert "activations are included" in plan(model, example=example).reasons[1]
    torch.testing.assert_close(model.state_dict(), state)
    assert torch.equal(generator, torch.get_rng_state())


def test_an_example_that_does_not_suit_is_named():
    with pytest.raises(FsdpkitError, match="example= does not suit UNet3d"):
        plan(UNet3d(), example={"volume": torch.empty(1, 1, 8, 8, 8)})
    assert "activations were not counted, since the example" in plan(UNet3d(), example=torch.empty(1, 3)).reasons[1]


@pytest.mark.parametrize("seed", range(20))
def test_no_plain_run_of_neighbours_is_less_full(seed):
    draw = random.Random(seed)
    parts = [
        Part(str(n), trained=draw.randrange(1000), kept=draw.randrange(9000), scratch=draw.randrange(3000))
        for n in range(9)
    ]
    capacities = [draw.choice([1, 2]) for _ in range(3)]

    def fullest(cuts):
        loads = [Load() for _ in capacities]
        for number, part in enumerate(parts):
            loads[sum(number >= cut for cut in cuts)].add(part)
        return max(load.peak / capacity for load, capacity in zip(loads, capacities, strict=True))

    best = min(map(fullest, itertools.combinations(range(1, 9), 2)))
    assert search(parts, capacities).fullest <= 1.001 * SAME_PEAK * best


@pytest.mark.parametrize("script", ["lightning", "two_halves", "bert", "unet3d"])
def test_example_script(script, simulate, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = simulate(Path(__file__).parents[3] / "recipes" / f"split_{script}.py", gpus=2, timeout=120)
    assert outcome.failure is None
    assert all(usage.peak_allocated for usage in outcome.usages)
    first, second = map(float, re.findall(r"epoch \d loss ([\d.]+)", "".join(capfd.readouterr())))
    assert second < first
