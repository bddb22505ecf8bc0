"""Real model classes on real ranks, against a single process."""

import pytest
import torch
import torch.distributed as dist

from fsdpkit.runtime.common.autocast import DTYPES
from fsdpkit.structure.norms import find_norms
from tests.models import CASES
from tests.parity import LAYOUTS, TIGHT, SeenOps, assert_trains_alike, autocast, batches, pair

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_fp32_gradients_match(name, layout):
    options = LAYOUTS[layout] | ({"blocks": ["first", "second"]} if name == "two_halves" else {})
    assert_trains_alike(*pair(CASES[name].build, **options), CASES[name])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_16_bit_gradients_match_autocast(name, precision):
    # oneDNN's 16-bit Conv3d backward sometimes gives non-finite gradients.
    with torch.backends.mkldnn.flags(enabled=False):
        assert_trains_alike(*pair(CASES[name].build, precision, **TIGHT), CASES[name], precision)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_norms_get_fp32_weights_and_matmuls_16_bit(name, precision):
    _, model = pair(CASES[name].build, precision)
    held = []
    for norm in find_norms(model).values():
        norm.register_forward_pre_hook(lambda norm, _: held.append(norm.weight.dtype))
    with SeenOps() as seen:
        CASES[name].loss(model, batches(CASES[name].batch)[0])
    assert set(held) == {torch.float32}
    # After the input come the weight, the bias and any statistics.
    received = {d for op, dtypes in seen.calls if op.endswith("_norm") and "native" in op for d in dtypes[1:]}
    assert received == (set() if name in ("llama", "t5", "mixtral") else {torch.float32})  # theirs are hand-written
    heavy = {dtypes[1] for op, dtypes in seen.calls if op in ("aten::addmm", "aten::mm", "aten::convolution")}
    assert DTYPES[precision] in heavy


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", CASES)
def test_evaluation_before_the_optimizer_is_built(name, precision):
    case = CASES[name]
    plain, model = pair(case.build, precision)
    batch = batches(case.batch)[0]
    with torch.inference_mode(), autocast(precision):
        expected, actual = case.loss(plain.eval(), batch), case.loss(model.eval(), batch)
    torch.testing.assert_close(actual, expected, rtol=1e-5 if precision == "fp32" else 0.02, atol=0)
    with torch.backends.mkldnn.flags(enabled=False):
        assert_trains_alike(plain.train(), model.train(), case, precision, steps=1)


@pytest.mark.parametrize("layout", ["default", "tight"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_generate_with_ranks_that_stop_at_different_lengths(name, layout):
    plain, model = pair(CASES[name].build, **LAYOUTS[layout])
    prompt = batches(CASES[name].batch)[dist.get_rank()]["input_ids"][:1]
    settings = {"max_new_tokens": 3 + 4 * dist.get_rank(), "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.eval().generate(prompt, **settings), plain.eval().generate(prompt, **settings))
    assert_trains_alike(plain.train(), model.train(), CASES[name])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("layout", ["default", "tight"])
def test_the_models_own_activation_checkpointing(layout, reentrant):
    def build():
        model = CASES["gpt2"].build()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    assert_trains_alike(*pair(build, **LAYOUTS[layout]), CASES["gpt2"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lora_on_a_frozen_bf16_base(layout):
    import peft

    def build():
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(CASES["llama"].build().bfloat16(), config)

    plain, model = pair(build, "bf16", **LAYOUTS[layout])
    assert model.get_submodule("base_model.model.lm_head").weight.dtype == torch.bfloat16
    assert_trains_alike(plain, model, CASES["llama"], "bf16")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["stem_and_pairs", "clip"])
def test_three_ranks_with_uneven_shards(name):
    assert_trains_alike(*pair(CASES[name].build, **TIGHT), CASES[name])


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["stem_and_pairs", "clip"])
def test_one_rank(name):
    assert_trains_alike(*pair(CASES[name].build, **TIGHT), CASES[name])
