"""What a training loop does around `recipe.apply`."""

import copy
import gc
import logging
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import fsdpkit
from fsdpkit import recipes
from fsdpkit.runtime.fsdp.model import find_sharded
from tests.models import CASES, StemAndPairs, cross_entropy
from tests.parity import (
    LAYOUTS,
    TIGHT,
    assert_same_gradients,
    assert_same_on_all_ranks,
    assert_same_weights,
    assert_trains_alike,
    backward_both,
    batches,
    counted_collectives,
    pair,
    whole,
)

pytestmark = pytest.mark.ranks(2)
PAIRS, CLIP = CASES["stem_and_pairs"], CASES["clip"]


def my_batch(case, step=0):
    return batches(case.batch, step)[dist.get_rank()]


def test_weights_are_sharded_and_classes_and_names_are_kept():
    plain, model = pair(CASES["gpt2"].build, "bf16")
    assert [type(m) for m in model.modules()] == [type(m) for m in plain.modules()]
    assert list(model.state_dict()) == list(plain.state_dict())
    assert model.lm_head.weight is model.transformer.wte.weight
    weight = model.transformer.h[0].mlp.c_fc.weight
    assert weight.dtype == torch.float32
    assert 2 * weight.to_local().numel() == weight.numel()


def test_ranks_that_built_different_weights_start_from_the_first():
    torch.manual_seed(0)
    first = StemAndPairs()
    torch.manual_seed(dist.get_rank())
    model = StemAndPairs()
    model.stem[0].running_mean += dist.get_rank()
    nn.init.constant_(model.stem[0].bias, dist.get_rank())
    assert_same_weights(first, recipes.auto().apply(model), tolerance=0)
    assert not model.stem[0].running_mean.any()


@pytest.mark.parametrize("layout", ["tight", "checkpointed"])
@pytest.mark.parametrize("frozen", [False, True])
def test_few_units_are_gathered_at_any_time(layout, frozen):
    def build():
        model = StemAndPairs(depth=8)
        model.layers.requires_grad_(not frozen)
        return model

    _, model = pair(build, "bf16", **LAYOUTS[layout])
    units = find_sharded(model)[0].units
    counts = []

    def count(*_):
        counts.append(sum(unit.unsharded[0].untyped_storage().nbytes() > 0 for unit in units))

    def count_now_and_in_backward(_module, _inputs, output):
        count()
        output.register_hook(count)

    for _, feed_forward in model.layers:
        feed_forward.inner[0].register_forward_hook(count_now_and_in_backward)
    for _ in range(2):
        cross_entropy(model, my_batch(PAIRS)).backward()
        assert len(counts) >= 16 and max(counts) <= 2 < len(units)
        count()
        assert counts[-1] == 0


def test_collectives_do_not_grow_with_the_number_of_norms():
    _, model = pair(CASES["resnet"].build, "bf16")
    with counted_collectives() as counts:
        CASES["resnet"].loss(model, my_batch(CASES["resnet"])).backward()
    assert counts == {"allgather": 1, "reduce_scatter": 1, "allreduce": 1}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("layout", ["default", "tight"])
def test_accumulation_reduces_once(layout, precision):
    plain, model = pair(CLIP.build, precision, **LAYOUTS[layout])
    with counted_collectives() as counts, model.no_sync():
        backward_both(plain, model, CLIP, precision, step=0)
        backward_both(plain, model, CLIP, precision, step=1)
    assert set(counts) == {"allgather"}
    backward_both(plain, model, CLIP, precision, step=2)
    assert_same_gradients(plain, model, precision)


def test_a_step_reduces_what_accumulation_left_unreduced():
    plain, model = pair(PAIRS.build)
    model.set_requires_gradient_sync(False)
    backward_both(plain, model, PAIRS)
    for each in (plain, model):
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert_same_weights(plain, model)


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}])
def test_adamw_and_clipping(kind):
    models = pair(CLIP.build)
    # A large epsilon, or Adam would blow rounding in gradients that are truly zero up to whole steps.
    optimizers = [torch.optim.AdamW(model.parameters(), eps=1e-3, **kind) for model in models]
    for step in range(2):
        backward_both(*models, CLIP, step=step)
        norms = [whole(nn.utils.clip_grad_norm_(m.parameters(), 0.1, foreach=kind.get("foreach"))) for m in models]
        torch.testing.assert_close(*norms)
        for model, optimizer in zip(models, optimizers, strict=True):
            nn.utils.clip_grad_value_(model.parameters(), 1e-3, foreach=kind.get("foreach"))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    assert_same_weights(*models)


@pytest.mark.parametrize("name", ["clip", "stem_and_pairs", "gpt2"])
def test_an_overflow_in_one_shard_skips_the_step_on_every_rank(name):
    _, model = pair(CASES[name].build, "fp16")
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu", init_scale=4)
    before = fsdpkit.full_state_dict(model)
    scaler.scale(CASES[name].loss(model, my_batch(CASES[name]))).backward()
    if dist.get_rank() == 1:
        next(p for p in model.parameters() if p.placements[0].is_shard()).grad.to_local().view(-1)[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert all(torch.equal(whole(p), before[name]) for name, p in model.named_parameters())


def test_an_optimizer_built_too_early_still_trains():
    plain, _ = pair(PAIRS.build)
    model = copy.deepcopy(plain)
    optimizers = [torch.optim.Adagrad(each.parameters(), eps=1e-2) for each in (plain, model)]
    recipes.auto().apply(model)
    backward_both(plain, model, PAIRS)
    for optimizer in optimizers:
        optimizer.step()
    assert_same_weights(plain, model)


@pytest.mark.parametrize("with_backward", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_batchnorm_statistics_are_the_mean_over_ranks_and_updated_once(layout, with_backward):
    case = CASES["resnet"]
    plain, model = pair(case.build, **LAYOUTS[layout])
    each_rank = [copy.deepcopy(plain) for _ in range(2)]
    for step in range(2):
        for reference, batch in zip(each_rank, batches(case.batch, step), strict=True):
            case.loss(reference, batch)
        loss = case.loss(model, my_batch(case, step))
        if with_backward:
            loss.backward()
    if not with_backward:
        assert_same_on_all_ranks(case.loss(model.eval(), batches(case.batch)[0]).detach())
    for (name, actual), *expected in zip(model.named_buffers(), *(m.buffers() for m in each_rank), strict=True):
        assert_same_on_all_ranks(actual)
        torch.testing.assert_close(actual.float(), (expected[0] + expected[1]) / 2, msg=name)


def test_sync_batchnorm_matches_the_whole_batch():
    plain, _ = pair(PAIRS.build)
    model = recipes.auto().apply(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)))
    cross_entropy(plain, [torch.cat(parts) for parts in zip(*batches(PAIRS.batch), strict=True)]).backward()
    cross_entropy(model, my_batch(PAIRS)).backward()
    assert_same_gradients(plain, model)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))


def test_activation_checkpointing_keeps_less_and_replays_dropout():
    def build():
        model = StemAndPairs(depth=6)
        for _, feed_forward in model.layers:
            feed_forward.inner.append(nn.Dropout(0.5))
        return model

    kept, models = [], [pair(build, activation_checkpointing=on)[1] for on in (False, True)]
    for model in models:
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, s=saved: s.append(t.nbytes) or t, lambda t: t):
            loss = cross_entropy(model, my_batch(PAIRS))
        loss.backward()
        kept.append(sum(saved))
    assert kept[1] < kept[0] / 3
    torch.testing.assert_close(*([whole(p.grad) for p in model.parameters()] for model in models))


def test_cpu_offload():
    assert_trains_alike(*pair(CLIP.build, cpu_offload=True, **TIGHT), CLIP)


def test_keep_fp32_runs_a_module_outside_autocast():
    _, model = pair(PAIRS.build, "bf16", keep_fp32=["head", "layers.1"])
    seen = {}
    for path in ("head", "layers.0.0.inner.out", "layers.1.0.inner.out"):
        model.get_submodule(path).register_forward_hook(
            lambda module, _, output, path=path: seen.update({path: (module.weight.dtype, output.dtype)})
        )
    assert model(my_batch(PAIRS)[0]).dtype == torch.float32
    assert seen["head"] == seen["layers.1.0.inner.out"] == (torch.float32, torch.float32)
    assert seen["layers.0.0.inner.out"] == (torch.bfloat16, torch.bfloat16)


def test_outputs_are_fp32_unless_the_script_has_its_own_autocast():
    _, model = pair(CASES["gpt2"].build, "bf16")
    assert model(**my_batch(CASES["gpt2"])).logits.dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert model(**my_batch(CASES["gpt2"])).logits.dtype == torch.bfloat16


def test_a_model_in_16_bits_or_channels_last_gets_fp32_master_weights():
    _, model = pair(lambda: StemAndPairs().bfloat16().to(memory_format=torch.channels_last), "bf16")
    cross_entropy(model, my_batch(PAIRS)).backward()
    assert {p.grad.dtype for p in model.parameters()} == {model.stem[0].running_var.dtype} == {torch.float32}
    assert "widened to fp32" in str(fsdpkit.describe(model))


def test_moving_or_reloading_a_sharded_model_keeps_it_training():
    plain, model = pair(PAIRS.build)
    model(my_batch(PAIRS)[0])  # leaves weights gathered
    torch.manual_seed(1)
    plain = PAIRS.build()
    model.cpu().to("cpu").float().load_state_dict(plain.state_dict())
    assert isinstance(model.head.weight, DTensor)
    assert_trains_alike(plain, model, PAIRS)


def test_what_was_applied_is_described_and_logged_once():
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("fsdpkit").addHandler(handler)
    try:
        _, model = pair(CASES["bert_huge_vocabulary"].build, "bf16", unit_bytes=2**22, activation_checkpointing=True)
    finally:
        logging.getLogger("fsdpkit").removeHandler(handler)
    description = fsdpkit.describe(model)
    assert messages == ([str(description)] if dist.get_rank() == 0 else [])
    table = description.units[0]
    assert table.modules == ("bert.embeddings.word_embeddings",)
    assert (table.stored, table.gathered, table.device.type) == ((torch.float32,), torch.bfloat16, "cpu")
    for text in (
        "2 ranks",
        "Norms in float32: 8 LayerNorm",
        "bert.encoder.layer.0-2",
        "cls.predictions.decoder.weight",
    ):
        assert text in str(description)


def test_zero_grad_drops_an_unfinished_accumulation():
    plain, model = pair(CLIP.build, "bf16")
    with model.no_sync():
        backward_both(plain, model, CLIP, "bf16")
    for each in (plain, model):
        each.vision_model.zero_grad()
    backward_both(plain, model, CLIP, "bf16", step=1)
    assert_same_gradients(plain, model, "bf16")


def test_gradient_hooks_from_before_and_after_sharding():
    plain, model = pair(PAIRS.build)[0], pair(PAIRS.build)[0]
    accumulated = []
    for each in (plain, model):
        each.head.weight.register_hook(lambda gradient: gradient * (torch.arange(16) % 2))
    recipes.auto().apply(model)
    for each in (plain, model):
        each.stem[2].weight.register_hook(lambda gradient: 3 * gradient)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(accumulated.append)
    backward_both(plain, model, PAIRS)
    assert_same_gradients(plain, model)
    assert len(accumulated) == len(list(model.parameters()))


def test_a_deleted_model_is_freed():
    _, model = pair(PAIRS.build, "bf16")
    optimizer = torch.optim.AdamW(model.parameters())
    cross_entropy(model, my_batch(PAIRS)).backward()
    optimizer.step()
    cross_entropy(model, my_batch(PAIRS))
    alive = [weakref.ref(part) for part in (model, model.head.weight, model.stem[0].weight)]
    del model, optimizer
    while gc.collect():
        pass
    assert [reference() for reference in alive] == [None] * 3


def test_assigning_to_data_between_steps():
    plain, model = pair(CLIP.build)
    for each in (plain, model):
        CLIP.loss(each, my_batch(CLIP))
        each.logit_scale.data = torch.clamp(each.logit_scale.data, 0, 1)
        each.text_projection.weight.data = each.text_projection.weight.data * 0.5 + each.visual_projection.weight.data
        each.visual_projection.weight.data = torch.eye(8, 16)
    assert whole(model.logit_scale) == 1
    assert_trains_alike(plain, model, CLIP)
    with pytest.raises(fsdpkit.FsdpkitError, match="Change shapes and dtypes before"):
        model.text_projection.weight.data = torch.zeros(16)


def test_a_statistic_is_that_of_the_whole_tensor():
    models = pair(PAIRS.build)
    backward_both(*models, PAIRS)
    expected, actual = (model.head.weight.grad for model in models)
    assert actual.norm().item() == pytest.approx(expected.norm().item())
    assert float(actual.abs().sum()) == pytest.approx(float(expected.abs().sum()))
    assert (actual == whole(actual).max().item()).any()  # on the rank that lacks it too
    assert len({f"{nn.utils.clip_grad_norm_(model.parameters(), 1):.3f}" for model in models}) == 1


@pytest.mark.parametrize("name", ["Adamax", "NAdam", "RAdam", "RMSprop", "Adadelta"])
def test_other_optimizers(name):
    models = pair(CASES["llama"].build)
    optimizers = [getattr(torch.optim, name)(model.parameters(), lr=1e-3) for model in models]
    for step in range(2):
        backward_both(*models, CASES["llama"], step=step)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(*models, tolerance=2e-6)
