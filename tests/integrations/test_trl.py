"""TRL's trainers on 2 ranks, against the same trainer in one process, weight by weight."""

import itertools
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import fsdpkit
from fsdpkit import recipes
from tests.models import hugging_face

STEPS, BATCH = 3, 4
WORDS = "the a cat dog bird sat ran flew on under over mat tree roof quickly slowly".split()  # noqa: SIM905
PROMPTS = ["the cat sat", "a dog ran quickly", "the bird", "a cat flew over"]
GOOD = [" on the mat", " under a tree slowly", " flew over the roof", " the dog"]
BAD = [" mat the on a", " tree", " sat sat sat", " a the roof under"]
DATA = {
    "SFT": {"prompt": PROMPTS, "completion": GOOD},
    "DPO": {"prompt": PROMPTS, "chosen": GOOD, "rejected": BAD},
    "KTO": {"prompt": PROMPTS, "completion": GOOD[:2] + BAD[2:], "label": [True, True, False, False]},
    "GRPO": {"prompt": PROMPTS[:2]},
}
SETTINGS = {
    # KTO's other losses estimate a divergence from pairs within each rank's batch, which one process pairs otherwise.
    "KTO": {"loss_type": "apo_zero_unpaired"},
    "GRPO": {"num_generations": 2, "max_completion_length": 4, "beta": 0.1},
}


def save_tiny_model(folder):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<s>", "</s>", *WORDS])}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    hugging_face(
        "LlamaForCausalLM", "LlamaConfig", vocab_size=len(vocabulary), initializer_range=0.2, **sizes
    )().save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return str(folder)


def sample_as_one_process():
    """In the place of `torch.multinomial`: each row of the whole batch has the same luck on whichever rank it is."""
    calls = itertools.count()

    def sample(probabilities, num_samples):
        rows, first = len(probabilities), len(probabilities) * (dist.get_rank() if dist.is_initialized() else 0)
        luck = torch.empty(BATCH, probabilities.shape[1]).exponential_(
            generator=torch.Generator().manual_seed(next(calls))
        )
        return (probabilities / luck[first : first + rows]).argmax(1, keepdim=True)

    return sample


def fine_tune(method, name, lora, folder, options=None):
    import datasets
    import peft
    import transformers
    import trl
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    settings = {"max_steps": STEPS, "learning_rate": 0.02, "optim": "sgd", "lr_scheduler_type": "constant"}
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    settings |= {"per_device_train_batch_size": BATCH if options is None else BATCH // 2} | SETTINGS.get(method, {})
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    trl.trainer.utils.disable_dropout_in_model(model)
    arguments = {
        "model": model,
        "args": getattr(trl, f"{method}Config")(str(folder), **settings),
        "train_dataset": datasets.Dataset.from_dict(DATA[method]),
        "processing_class": transformers.AutoTokenizer.from_pretrained(name),
        "peft_config": peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False) if lora else None,
    }
    if method == "GRPO":
        arguments["reward_funcs"] = lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids]
        model.generation_config.min_new_tokens = 4  # so that every rank samples as often
    torch.manual_seed(0)
    kind = getattr(trl, f"{method}Trainer")
    trainer = kind(**arguments) if options is None else recipes.auto(**options).trainer(trainer_class=kind, **arguments)
    before = fsdpkit.full_state_dict(trainer.model)
    with patch("torch.multinomial", sample_as_one_process()):
        trainer.train()
    after = fsdpkit.full_state_dict(trainer.model)
    trainable = {
        name for name, weight in trainer.model.named_parameters(remove_duplicate=False) if weight.requires_grad
    }
    return {name: after[name] - before[name] for name in after if after[name].is_floating_point()}, trainable


def follow(method, name, lora, folder, options):
    expected = torch.load(folder / "updates.pt")
    actual, trainable = fine_tune(method, name, lora, folder, options)
    assert actual.keys() == expected.keys()
    largest, worst = max(update.abs().max() for update in expected.values()), 0.0
    for key, update in expected.items():
        assert update.any() or key not in trainable, f"{key} does not train in one process"
        # Of this weight's own update. The second term is the rounding of the weight that it is added to.
        error, size = (actual[key] - update).abs().max(), update.abs().max()
        assert error <= 0.01 * size + 1e-6, f"{key} is off by {error} of {size}"
        worst = max(worst, float(error))
    assert largest > 1e-4
    print(f"{method}, LoRA {lora}: the largest update is {largest:.1e}, and the largest difference {worst:.1e}")


def compare(method, name, lora, folder, on_ranks, **options):
    torch.save(fine_tune(method, name, lora, folder)[0], folder / "updates.pt")
    on_ranks(2, follow, method=method, name=name, lora=lora, folder=folder, options=options)


@pytest.mark.parametrize(
    ("method", "lora"), [("SFT", False), ("SFT", True), ("DPO", False), ("DPO", True), ("KTO", False), ("GRPO", False)]
)
def test_a_tiny_model_with_a_unit_for_each_block(method, lora, on_ranks, tmp_path):
    compare(method, save_tiny_model(tmp_path / "model"), lora, tmp_path, on_ranks, unit_bytes=0, idle_bytes=0)


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_pretrained_distilgpt2(method, lora, on_ranks, tmp_path):
    compare(method, "distilbert/distilgpt2", lora, tmp_path, on_ranks)
