"""What is saved loads into the plain model, and resumes on another number of ranks."""

import copy
import io
import resource
import shutil
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fsdpkit
from fsdpkit import FsdpkitError
from fsdpkit.cli.main import main
from fsdpkit.runtime.distributed import barrier, ranks
from tests.models import CASES, StemAndPairs
from tests.parity import TIGHT, assert_same_on_all_ranks, assert_same_weights, batches, pair, whole

pytestmark = pytest.mark.ranks(2)


def adamw(model):
    groups = [[p for p in model.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False)]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], eps=1e-3)


def train(model, optimizer, case, steps):
    for step in steps:
        case.loss(model, batches(case.batch, step)[0]).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("sharded_first", [True, False])
@pytest.mark.parametrize("name", ["clip", "stem_and_pairs", pytest.param("gpt2", marks=pytest.mark.ranks(3))])
def test_resuming_between_a_sharded_and_a_plain_model(name, sharded_first, tmp_path):
    first, second = pair(CASES[name].build, **TIGHT)[:: -1 if sharded_first else 1]
    optimizer, fresh = adamw(first), adamw(second)
    for step in range(2):  # the second save replaces the first
        train(first, optimizer, CASES[name], [step])
        optimizer.param_groups[0]["lr"] = 0.01
        fsdpkit.save(tmp_path / "run", first, optimizer)
    fsdpkit.load(tmp_path / "run", second, fresh)
    train(first, optimizer, CASES[name], [2, 3])
    train(second, fresh, CASES[name], [2, 3])
    assert_same_weights(first, second)
    assert [entry.name for entry in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize("name", ["bert_huge_vocabulary", "resnet", "clip"])
def test_export_loads_into_the_plain_model(name, tmp_path):
    case = CASES[name]
    plain, model = pair(case.build)
    train(model, adamw(model), case, [0])
    case.loss(model, batches(case.batch)[dist.get_rank()])  # lets BatchNorm statistics drift apart
    fsdpkit.export(model, tmp_path / "model.safetensors")
    plain.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    for key, value in model.state_dict().items():
        assert_same_on_all_ranks(whole(value))
        assert torch.equal(whole(value), plain.state_dict()[key]), key


@pytest.mark.parametrize("name", ["gpt2", "bert_huge_vocabulary", "mixtral"])
def test_both_exports_load_with_from_pretrained(name, tmp_path):
    _, model = pair(CASES[name].build)
    train(model, adamw(model), CASES[name], [0])
    fsdpkit.export(model, tmp_path / "exported")
    fsdpkit.save(tmp_path / "run", model)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / f"converted{dist.get_rank()}")]) == 0
    for folder in ("exported", f"converted{dist.get_rank()}"):
        assert_same_weights(type(model).from_pretrained(tmp_path / folder), model, tolerance=0)


@contextmanager
def files_limited_to(size):
    """What a full disk does to a write."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("size", [100, 20_000])
def test_a_failed_save_leaves_the_previous_checkpoint_and_the_users_files(size, tmp_path):
    plain, model = pair(StemAndPairs)
    with (tmp_path / f"{dist.get_rank()}.log").open("w") as log:
        for _ in range(2):
            fsdpkit.save(tmp_path, model)
        log.write("still mine")
    train(model, optimizer := adamw(model), CASES["stem_and_pairs"], [0])
    for folder in (tmp_path, tmp_path / "first"):
        with (
            files_limited_to(size) if dist.get_rank() == 1 else nullcontext(),
            pytest.raises(FsdpkitError, match="Could not save .* and left it as it was"),
        ):
            fsdpkit.save(folder, model, optimizer)
    with pytest.raises(FsdpkitError, match="Writing step failed"):
        fsdpkit.save(tmp_path, model, step=lambda: 1)
    with pytest.raises(FsdpkitError, match="ema= holds sharded tensors"):
        fsdpkit.save(tmp_path, model, ema=model.state_dict())
    fsdpkit.load(tmp_path, other := StemAndPairs())
    assert_same_weights(plain, other, tolerance=0)
    assert (tmp_path / f"{dist.get_rank()}.log").read_text() == "still mine"
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["0.log", "1.log", "fsdpkit-shards-2", "fsdpkit.json"]


def damage_copies(tmp_path):
    def damaged(name, file, change):
        file = shutil.copytree(tmp_path / "good", tmp_path / name) / file
        file.write_bytes(change(file.read_bytes())) if change else file.unlink()

    damaged("newer", "fsdpkit.json", lambda data: data.replace(b'"format": 1', b'"format": 99'))
    damaged("no_manifest", "fsdpkit.json", lambda data: data[:50])
    damaged("truncated", "fsdpkit-shards-1/__1_0.distcp", lambda data: data[:-1])
    damaged("flipped", "fsdpkit-shards-1/__0_0.distcp", lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:])
    damaged("incomplete", "fsdpkit-shards-1/.metadata", None)
    (tmp_path / "weights.pt").write_bytes(b"a file of some other format")


def test_bad_paths_damage_and_other_models_are_refused_before_the_model_changes(tmp_path):
    plain, model = pair(StemAndPairs)
    fsdpkit.save(tmp_path / "weights", other := StemAndPairs())
    fsdpkit.save(tmp_path / "good", other, torch.optim.AdamW(other.parameters()))
    fsdpkit.save(tmp_path / "grouped", other, adamw(other))
    fsdpkit.save(tmp_path / "sgd", other, torch.optim.SGD(other.parameters()))
    fsdpkit.export(other, tmp_path / "model.safetensors")
    for name, other in {"deeper": StemAndPairs(depth=4), "wider": StemAndPairs(width=8)}.items():
        fsdpkit.save(tmp_path / name, other, torch.optim.AdamW(other.parameters()))
    ranks.on_first_rank(lambda: damage_copies(tmp_path))
    with pytest.raises(FsdpkitError, match="is a file, and a checkpoint is a folder"):
        fsdpkit.save(tmp_path / "weights.pt", model)
    with pytest.raises(FsdpkitError, match="not a whole safetensors file"):
        fsdpkit.load(tmp_path / "weights.pt", model)
    with pytest.raises(FsdpkitError, match="Take it from the result"):
        fsdpkit.load(tmp_path / "good", model, step=0)
    for folder, message in {
        "missing": "does not exist",
        "good/fsdpkit-shards-1": "has no fsdpkit.json",
        "model.safetensors": "holds weights only",
        "weights": "saved without optimizer=",
        "deeper": r"`layers.3.*` is \(.*\) there and absent here",
        "wider": r"`stem.1.weight` is \(8, .*\) there and \(16, .*\) here",
        "grouped": "other parameter groups",
        "sgd": "kind SGD, and this one of AdamW",
        "newer": "has format 99",
        "no_manifest": "fsdpkit.json cannot be read",
        "truncated": "__1_0.distcp has .* bytes, not",
        "flipped": "__0_0.distcp has changed",
        "incomplete": ".metadata is missing",
    }.items():
        with pytest.raises(FsdpkitError, match=message):
            fsdpkit.load(tmp_path / folder, model, torch.optim.AdamW(model.parameters()))
    assert_same_weights(plain, model, tolerance=0)


def test_one_ranks_share_is_not_saved_as_the_model(tmp_path):
    plain, model = pair(StemAndPairs)
    if dist.get_rank() == 0:
        with (
            patch.object(barrier, "PATIENCE_SECONDS", 0.1),
            pytest.raises(FsdpkitError, match="only this rank's share"),
        ):
            torch.save(model.state_dict(), io.BytesIO())
    dist.barrier()
    kept = copy.deepcopy(model.state_dict())  # as early stopping does
    train(model, optimizer := adamw(model), CASES["stem_and_pairs"], [0])
    torch.save([kept, optimizer.state_dict()], file := io.BytesIO())
    weights, moments = torch.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close(weights, plain.state_dict(), rtol=0, atol=0)
    held = [weight for group in optimizer.param_groups for weight in group["params"]]
    assert moments["state"] and all(state["exp_avg"].shape == held[i].shape for i, state in moments["state"].items())
    model.load_state_dict(kept)
    assert_same_weights(plain, model, tolerance=0)


@pytest.mark.parametrize("advice", ["save them", "evaluate and generate"])
def test_a_rank_that_acts_alone_is_told_so(advice, tmp_path):
    _, model = pair(StemAndPairs)
    with patch.multiple(barrier, PATIENCE_SECONDS=0.1, _GIVE_UP_SECONDS=0.1, _KEYS="alone"), torch.no_grad():
        if dist.get_rank() == 0:
            with pytest.raises(FsdpkitError, match=f"{advice}.* on every rank"):
                fsdpkit.export(model, tmp_path / "a.safetensors") if "save" in advice else model(torch.ones(2, 3, 8, 8))


@pytest.mark.ranks(1)
def test_a_single_rank_saves_a_plain_state_dict(tmp_path):
    plain, model = pair(StemAndPairs)
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), plain.state_dict())


def test_what_a_killed_save_left_is_ignored_and_then_cleared(tmp_path):
    def leave_debris():
        for folder in (tmp_path / "run" / "fsdpkit-shards-2", tmp_path / ".other.partial" / "fsdpkit-shards-1"):
            folder.mkdir(parents=True)
            (folder / "__0_0.distcp").write_bytes(b"half")

    plain, model = pair(StemAndPairs)
    fsdpkit.save(tmp_path / "run", model)
    ranks.on_first_rank(leave_debris)
    fsdpkit.load(tmp_path / "run", resumed := StemAndPairs())
    assert_same_weights(plain, resumed, tolerance=0)
    for name in ("run", "other"):
        fsdpkit.save(tmp_path / name, model)
        fsdpkit.load(tmp_path / name, resumed)
        assert len(list((tmp_path / name).iterdir())) == 2
    assert len(list(tmp_path.iterdir())) == 2


def test_wrappers_do_not_change_the_names(tmp_path):
    plain, model = pair(StemAndPairs)
    fsdpkit.save(tmp_path, torch.compile(model, backend="eager"), torch.optim.AdamW(model.parameters()))
    other = StemAndPairs()
    other.head = torch.compile(other.head, backend="eager")
    fsdpkit.load(tmp_path, DistributedDataParallel(other), torch.optim.AdamW(other.parameters()))
    assert_same_weights(plain, other, tolerance=0)
