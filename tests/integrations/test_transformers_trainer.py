"""`recipe.trainer()` on two ranks, against Transformers' own Trainer in a single process."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from tests.integrations.test_accelerate import script_objects
from tests.parity import TIGHT


def trainer_model(lora, seed=0):
    model = script_objects("llama", seed=0 if lora else seed)[0]
    if not lora:
        return model
    import peft

    torch.manual_seed(seed)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))


def run_trainer(folder, lora, sharded, resume=None):
    import transformers

    tokens = script_objects()[2].dataset
    data = [{"input_ids": row, "labels": row} for row in tokens]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2 if sharded else 4,
        gradient_accumulation_steps=2,
        max_steps=4,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        max_grad_norm=0.5,
        logging_steps=1,
        save_steps=2,
        eval_steps=2,
        eval_strategy="steps",
        load_best_model_at_end=True,
        disable_tqdm=True,
    )
    build = recipes.transformer(**TIGHT).trainer if sharded else transformers.Trainer
    trainer = build(trainer_model(lora, seed=int(bool(resume))), arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model(folder / "final")
    logged = [[entry.get(key) for key in ("loss", "grad_norm", "eval_loss")] for entry in trainer.state.log_history]
    torch.save(logged, folder / f"logged{arguments.process_index}.pt")
    if sharded:
        assert fsdpkit.describe(trainer.model).ranks == 2
        dist.barrier()


@pytest.mark.parametrize("lora", [False, True])
def test_training_evaluating_saving_and_resuming(lora, on_ranks, tmp_path):
    def results(name):
        (file,) = (tmp_path / name / "final").glob("*.safetensors")
        return safetensors.torch.load_file(file), torch.load(tmp_path / name / "logged0.pt")

    on_ranks(1, run_trainer, folder=tmp_path / "plain", lora=lora, sharded=False)
    for name, resume in (("sharded", None), ("resumed", str(tmp_path / "sharded" / "checkpoint-2"))):
        on_ranks(2, run_trainer, folder=tmp_path / name, lora=lora, sharded=True, resume=resume)
        torch.testing.assert_close(results(name), results("plain"), atol=1e-4, rtol=0)


@pytest.mark.ranks(2)
def test_precision_and_refusals(tmp_path):
    import transformers

    def trainer(precision=None, trainer_class=None, use_cpu=True, **options):
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=use_cpu, **options)
        return recipes.auto(precision=precision).trainer(trainer_model(False), arguments, trainer_class=trainer_class)

    assert fsdpkit.describe(trainer(bf16=True).model).precision == "bf16"
    assert fsdpkit.describe(trainer("bf16").model).precision == "bf16"
    with pytest.raises(FsdpkitError, match="precision='fp16', but .* asks for bf16"):
        trainer("fp16", bf16=True)
    with pytest.raises(FsdpkitError, match="subclass of transformers.Trainer"):
        trainer(trainer_class=dict)
    with pytest.raises(FsdpkitError, match="use_cpu=True"):
        trainer(use_cpu=False)
