"""A split model against the plain one, weight by weight, on virtual GPUs."""

import copy
import gc
import io
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from fsdpkit.runtime import torch_private
from fsdpkit.runtime.common.nested import map_tensors
from fsdpkit.structure.holders import find_holders, find_tied_holders
from tests.models import CASES, GPT2, TOKENS, StemAndPairs, TwoHalves, feed_forward, hugging_face
from tests.parity import autocast

pytestmark = pytest.mark.virtual_gpus(4)

MAIN = ["stem_and_pairs", "two_halves", "bert_huge_vocabulary", "unet3d", "gpt2", "llama", "t5", "resnet"]
HALVES = {"first": 0, "second": 1}


def split_pair(build, precision="fp32", **options):
    torch.manual_seed(0)
    plain = build()
    split = recipes.auto(parallelism="split", precision=precision, **options).apply(copy.deepcopy(plain))
    return plain.cuda(), split


def on_first_gpu(batch):
    return map_tensors(lambda tensor: tensor.cuda(0), batch)


def gpus_of(model):
    return {name: tensor.device.index for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def assert_same_gradients(plain, split, tolerance=1e-5):
    for (name, expected), actual in zip(plain.named_parameters(), split.parameters(), strict=True):
        assert (expected.grad is None) == (actual.grad is None), name
        if expected.grad is not None:
            assert actual.grad.device == actual.device, name
            assert (expected.grad.cpu() - actual.grad.cpu()).abs().max() <= tolerance, name


def assert_trains_alike(plain, split, case, precision="fp32", steps=2):
    """The second step is the first in which stages run unwatched."""
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (plain, split)]
    for _ in range(steps):
        batch = on_first_gpu(case.batch())
        for model, optimizer in zip((plain, split), optimizers, strict=True):
            optimizer.zero_grad()
            with autocast(precision):
                loss = case.loss(model, batch)
            loss.backward()
            optimizer.step()
        assert_same_gradients(plain, split, 1e-5 if precision == "fp32" else 1e-2)


def example_of(case):
    batch = case.batch()
    return batch if isinstance(batch, dict) else batch[0]


class Transfers(TorchDispatchMode):
    """The shape of each tensor that goes from one GPU to another."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten._to_copy.default and args[0].is_cuda and result.device != args[0].device:
            self.shapes.append(tuple(result.shape))
        return result


@pytest.mark.parametrize(("name", "gpus"), [(name, gpus) for name in CASES for gpus in (2, 4)[: 1 + (name in MAIN)]])
def test_automatic_placement(name, gpus):
    plain, split = split_pair(CASES[name].build, stages=gpus, example=example_of(CASES[name]))
    assert len({weight.device for weight in split.parameters()}) == gpus
    assert "activations are included" in str(fsdpkit.describe(split))
    assert_trains_alike(plain, split, CASES[name])


@pytest.mark.parametrize("gpus", [2, 4])
@pytest.mark.parametrize("name", MAIN)
def test_random_placement(name, gpus):
    model, draw = CASES[name].build(), random.Random(f"{name}{gpus}")
    tied = {path for names in find_tied_holders(model) for path in names}
    placement = {path: draw.randrange(gpus) for path in find_holders(model)} | dict.fromkeys(tied, draw.randrange(gpus))
    plain, split = split_pair(CASES[name].build, placement=placement, activation_checkpointing=gpus == 4)
    assert_trains_alike(plain, split, CASES[name])


@pytest.mark.parametrize(("name", "precision"), [("stem_and_pairs", "fp16"), ("llama", "bf16")])
def test_sixteen_bits_with_activation_checkpointing(name, precision):
    plain, split = split_pair(CASES[name].build, precision, activation_checkpointing=True)
    assert fsdpkit.describe(split).norm_dtypes == (torch.float32,)
    assert_trains_alike(plain, split, CASES[name], precision)


def test_a_scaled_and_clipped_step():
    plain, split = split_pair(StemAndPairs, "fp16", keep_fp32="head")
    optimizer, scaler = torch.optim.AdamW(split.parameters()), torch.amp.GradScaler(init_scale=64)
    images, labels = CASES["stem_and_pairs"].batch()
    scaler.scale(F.cross_entropy(split(images), labels.cuda())).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(split.parameters(), 0.01)
    assert nn.utils.get_total_norm([weight.grad for weight in split.parameters()]).item() == pytest.approx(0.01, 1e-3)
    scaler.step(optimizer)
    assert not torch.equal(plain.head.weight.cpu(), split.head.weight.cpu())


def test_each_tensor_crosses_once():
    _, split = split_pair(StemAndPairs, placement={"stem": 0, "layers.1": 1})
    images = torch.randn(4, 3, 8, 8, device="cuda")
    with Transfers() as seen:
        split(images)
    assert seen.shapes == [(4, 16, 16), (4, 5)]  # for attn(x) + x, and the output


def test_a_stage_runs_unwatched_after_its_first_call():
    _, split = split_pair(TwoHalves, placement=HALVES)
    outside, modes = torch_private.innermost_function_mode(), []
    split.second.norm.register_forward_hook(lambda *_: modes.append(torch_private.innermost_function_mode()))
    for _ in range(2):
        split(torch.randn(4, 8))
    assert [mode is outside for mode in modes] == [False, True]


@pytest.mark.parametrize("labels_on", ["cuda:0", "cpu"])
def test_labels_go_to_large_logits(labels_on):
    plain, split = split_pair(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 40_000)), placement={"0": 0, "1": 1})
    inputs, labels = torch.randn(8, 4, device="cuda"), torch.randint(40_000, (8,), device=labels_on)
    with Transfers() as seen:
        logits = split(inputs)
        loss = F.cross_entropy(logits.view(8, -1), labels)
        total = torch.zeros((), device="cuda:0")
        total += loss.detach()
        loss.backward()
    assert (8, 40_000) not in seen.shapes
    expected = F.cross_entropy(plain(inputs), labels.cuda())
    expected.backward()
    assert f"{loss:.4f}" == f"{total:.4f}" == f"{expected:.4f}"
    assert (logits.argmax(1) == labels.cuda()).sum().item() == 0
    assert type(pickle.loads(pickle.dumps(logits.detach()))) is torch.Tensor
    assert_same_gradients(plain, split)


class Unruly(nn.Module):
    """Writes to its input, appends to its caller's list, and keeps a tensor that is no buffer."""

    def __init__(self):
        super().__init__()
        self.linear, self.table = nn.Linear(8, 8), torch.arange(8.0, device="cuda:0")

    def forward(self, x, found):
        found.append(self.linear(x.relu_()) + found[0] + self.table + torch.ones(8, device="cuda"))
        return {"last": found[-1]}


class AroundUnruly(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = nn.Linear(8, 8), Unruly(), nn.Parameter(torch.ones(8))

    def forward(self, inputs):
        x, found = self.first(inputs), [inputs]
        last = self.second(x, found)["last"]
        x = x.clone()
        x[:, :2] += last[:, :2]
        return F.linear(x * self.gain + found[1], self.first.weight.T)[:, :5]


def test_side_effects_reach_the_caller():
    plain, split = split_pair(AroundUnruly, placement={"first": 0, "second": 1})
    assert_trains_alike(plain, split, CASES["two_halves"], steps=3)


class Recomputing(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.stem, self.reentrant = nn.Linear(8, 8), reentrant
        self.blocks = nn.ModuleList(nn.Sequential(feed_forward(8), nn.Dropout(0.5)) for _ in range(3))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:

            def residual(x, block=block):
                return block(x) + x

            x = residual(x) if self.reentrant is None else checkpoint(residual, x, use_reentrant=self.reentrant)
        return x


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_models_own_checkpointing_repeats_its_dropout(reentrant):
    models = [
        split_pair(lambda r=r: Recomputing(r), placement={"stem": 0, "blocks.1": 1})[1] for r in (None, reentrant)
    ]
    for model in models:
        torch.manual_seed(1)
        for _ in range(2):
            model(torch.randn(4, 8)).square().mean().backward()
    assert_same_gradients(*models)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_generate(name):
    plain, split = split_pair(CASES[name].build)
    ids = torch.randint(3, 50, (2, 5), device="cuda")
    for options in ({}, {"num_beams": 2}):
        with torch.inference_mode(not options):
            expected, actual = (model.eval().generate(ids, max_new_tokens=4, **options) for model in (plain, split))
        assert torch.equal(expected, actual)


def test_the_placement_survives_moves():
    _, split = split_pair(TwoHalves, placement=HALVES)
    optimizer, placed = torch.optim.AdamW(split.parameters()), gpus_of(split)
    for move in (split.cuda, lambda: split.to("cuda:0"), lambda: split.to(torch.device("cuda", 1))):
        split(torch.randn(4, 8)).sum().backward()
        optimizer.step()
        split.cpu()
        assert split(torch.randn(4, 8)).device.type == "cpu"
        optimizer.load_state_dict(optimizer.state_dict())  # which takes the state to the CPU
        move()
        assert gpus_of(split) == placed
    optimizer.step()
    assert all(state["exp_avg"].device == weight.device for weight, state in optimizer.state.items())
    with pytest.raises(FsdpkitError, match="fp32 master weights"):
        split.half()


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False).cuda()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
@pytest.mark.parametrize("name", ["stem_and_pairs", "gpt2"])
def test_a_copy_is_split_the_same_way(name, duplicate):
    plain, split = split_pair(CASES[name].build, activation_checkpointing=True, keep_fp32=nn.LayerNorm)
    other = duplicate(split)
    assert gpus_of(other) == gpus_of(split)
    assert_trains_alike(plain, other, CASES[name])
    assert all(weight.grad is None for weight in split.parameters())
    split.load_state_dict(plain.state_dict())
    assert_trains_alike(plain, split, CASES[name], steps=1)
    with pytest.raises(FsdpkitError, match="already been applied"):
        recipes.auto(parallelism="split").apply(other)


def test_a_model_on_the_meta_device_is_read_onto_its_stages(tmp_path):
    plain = TwoHalves()
    fsdpkit.export(plain, tmp_path / "model.safetensors")
    with torch.device("meta"):
        loaded, fresh = TwoHalves(), TwoHalves()
    fsdpkit.load(tmp_path / "model.safetensors", loaded)
    for model in (loaded, fresh):
        recipes.auto(placement=HALVES, precision="fp32").apply(model)
        assert model.second.out.weight.device.index == 1
    assert fresh(torch.randn(4, 8)).isfinite().all()
    assert_trains_alike(plain.cuda(), loaded, CASES["two_halves"])


@pytest.mark.parametrize("rows", [7, 2, 1])
def test_micro_batches_give_the_whole_batchs_gradients(rows):
    plain, split = split_pair(hugging_face("GPT2LMHeadModel", "GPT2Config", **GPT2, **TOKENS), micro_batches=3)
    ids = torch.randint(3, 50, (rows, 6), device="cuda")
    labels = ids.clone()
    labels[-1, 3:] = labels[1:4] = -100  # parts with few labels, and with none
    sizes = []
    split.lm_head.register_forward_hook(lambda _module, _inputs, output: sizes.append(len(output)))
    for model in (plain, split):
        output = model(input_ids=ids, labels=labels)
        (output.loss + output.logits.square().mean()).backward()
    assert sizes[-min(rows, 3) :] == {7: [2, 2, 3], 2: [1, 1], 1: [1]}[rows]
    assert_same_gradients(plain, split)


def test_micro_batches_are_refused_where_samples_meet():
    _, split = split_pair(lambda: nn.Sequential(nn.Linear(4, 4), nn.Softmax(0), nn.Linear(4, 4)), micro_batches=2)
    with pytest.raises(FsdpkitError, match="other results for parts of a batch"):
        split(torch.randn(4, 4))


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ({"bert.encodr": 1}, "matches no module .* Did you mean 'bert.encoder'"),
        ({"bert.encoder.layer.0-1": 0, "bert.encoder.layer.1-2": 1}, "overlap: both name `bert.encoder.layer.1`"),
        ({"bert": 0, "cls": 4}, "names GPU 4, but there are only 4"),
        ({"bert": 0, "cls": 1}, "`cls.predictions.decoder.weight` is tied to `bert.embeddings.word_embeddings.weight`"),
    ],
)
def test_a_bad_placement_is_refused_before_anything_moves(placement, message):
    model = CASES["bert_huge_vocabulary"].build()
    with pytest.raises(FsdpkitError, match=message):
        recipes.auto(placement=placement).apply(model)
    assert set(gpus_of(model).values()) == {None}


def test_a_tied_head_follows_its_table():
    plain, split = split_pair(CASES["bert_huge_vocabulary"].build, placement={"bert.embeddings": 1, "bert.encoder": 0})
    assert split.cls.predictions.decoder.weight is split.bert.embeddings.word_embeddings.weight
    assert split.cls.predictions.bias.device.index == 1
    assert split.cls.predictions.transform.dense.weight.device.index == 0
    assert_trains_alike(plain, split, CASES["bert_huge_vocabulary"])


def test_transformers_trainer_in_one_process(tmp_path):
    import transformers

    data = [{"input_ids": row, "labels": row} for row in torch.randint(3, 50, (4, 7))]
    options = {"per_device_train_batch_size": 4, "max_steps": 2, "save_steps": 1, "optim": "sgd", "learning_rate": 0.1}
    arguments = transformers.TrainingArguments(tmp_path, lr_scheduler_type="constant", max_grad_norm=0, **options)
    plain = CASES["llama"].build()
    trainer = recipes.transformer(parallelism="split").trainer(copy.deepcopy(plain), arguments, train_dataset=data)
    trainer.train()
    assert len(set(gpus_of(trainer.model).values())) == 4
    ids, optimizer = torch.stack([row["labels"] for row in data]), torch.optim.SGD(plain.parameters(), lr=0.1)
    for _ in range(2):
        plain(input_ids=ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(fsdpkit.full_state_dict(trainer.model), plain.state_dict(), atol=1e-5, rtol=0)


def test_micro_batches_leave_a_training_batchnorm_the_whole_batch():
    plain, split = split_pair(StemAndPairs, micro_batches=2)
    assert "Batches are not cut" in str(fsdpkit.describe(split))
    assert_trains_alike(plain, split, CASES["stem_and_pairs"])


def test_a_checkpointed_step_leaves_no_activations_to_the_garbage_collector():
    _, split = split_pair(StemAndPairs, activation_checkpointing=True)
    images, held = torch.randn(64, 3, 8, 8, device="cuda"), []
    gc.collect(), gc.disable()
    try:
        for _ in range(3):
            split(images).sum().backward()
            held.append(sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count()))))
    finally:
        gc.enable()
    assert held[2] == held[1]
