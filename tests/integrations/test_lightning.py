"""`recipe.strategy()` under both Lightning packages, against a Trainer in a single process."""

import copy
import importlib
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fsdpkit
from fsdpkit import FsdpkitError, recipes
from tests.models import StemAndPairs, feed_forward
from tests.parity import TIGHT, assert_same_on_all_ranks, assert_same_weights, counted_collectives

pytestmark = pytest.mark.ranks(2)
both_packages = pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


@cache
def classifier_class(package):
    class Classifier(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = StemAndPairs()
            self.temperature = nn.Parameter(torch.tensor(1.0))

        def loss(self, batch):  # no forward: the steps call a child
            return F.cross_entropy(self.net(batch[0]) / self.temperature, batch[1])

        def training_step(self, batch, batch_idx):
            return self.loss(batch)

        def validation_step(self, batch, batch_idx):
            self.log("loss", self.loss(batch), sync_dist=self.trainer.world_size > 1)

        test_step = validation_step

        def predict_step(self, batch, batch_idx):
            return self.net(batch[0])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]

    return Classifier


def loader(batch_size):
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(torch.randn(32, 3, 8, 8, generator=generator), torch.randint(5, (32,), generator=generator))
    return DataLoader(data, batch_size=batch_size)


def sharded_trainer(package, recipe=None, **options):
    recipe = recipe or recipes.transformer(**TIGHT)
    settings = QUIET | {"enable_checkpointing": False, "max_epochs": 2, "sync_batchnorm": True} | options
    return importlib.import_module(package).Trainer(devices=2, strategy=recipe.strategy(), **settings)


def my_half():
    """Every second sample, in order, so that the ranks' batches add up to those of `loader(8)`."""
    data = loader(1).dataset
    return DataLoader(data, batch_size=4, sampler=torch.utils.data.DistributedSampler(data, shuffle=False))


@contextmanager
def single_trainer(package, **options):
    with patch.dict("os.environ", clear=True):
        settings = QUIET | {"enable_checkpointing": False, "max_epochs": 2} | options
        yield importlib.import_module(package).Trainer(devices=1, **settings)


def fit_both(package, build, **options):
    plain, model = build(), build()
    with single_trainer(package, **options) as trainer:
        trainer.fit(plain, loader(8))
    sharded_trainer(package, **options).fit(model, my_half())
    return plain, model


@both_packages
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_val": 0.05},
        {"gradient_clip_val": 0.002, "gradient_clip_algorithm": "value"},
        {"accumulate_grad_batches": 3},
    ],
    ids=str,
)
def test_fit_matches_a_single_process(package, options):
    for name in ("lightning.pytorch", "pytorch_lightning"):  # having both imported must not confuse it
        importlib.import_module(name)
    plain, model = fit_both(package, classifier_class(package), **options)
    assert_same_weights(plain, model)
    assert not torch.equal(plain.net.head.weight, classifier_class(package)().net.head.weight)
    torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))


def test_accumulation_reduces_once_a_step():
    trainer = sharded_trainer(
        "lightning.pytorch", recipes.auto(), accumulate_grad_batches=4, max_epochs=1, sync_batchnorm=False
    )
    with counted_collectives() as counts:
        trainer.fit(classifier_class("lightning.pytorch")(), my_half())
    assert counts["reduce_scatter"] == 1


@both_packages
@pytest.mark.parametrize(
    ("ours", "theirs", "dtype"),
    [
        (None, "bf16-mixed", torch.bfloat16),
        (None, "16-mixed", torch.bfloat16),  # Lightning's own choice on a CPU, which it announces
        ("fp16", "16-mixed", torch.float16),
        ("fp16", None, torch.float16),
        ("bf16", None, torch.bfloat16),
    ],
)
def test_mixed_precision(package, ours, theirs, dtype):
    model, seen = classifier_class(package)(), set()
    for module in (model.net.stem[2], model.net.layers[1][0].norm, model.net.head):
        module.register_forward_pre_hook(lambda m, _: seen.add((type(m), m.weight.dtype)))
    trainer = sharded_trainer(
        package,
        recipes.auto(precision=ours),
        precision=theirs,
        gradient_clip_val=1,
        sync_batchnorm=False,
        max_epochs=4,
    )
    before = trainer.validate(model, my_half(), verbose=False)[0]["loss"]
    trainer.fit(model, my_half())
    assert trainer.validate(model, my_half(), verbose=False)[0]["loss"] < before
    assert seen == {(nn.BatchNorm2d, torch.float32), (nn.LayerNorm, torch.float32), (nn.Linear, dtype)}
    assert (trainer.precision_plugin.scaler is not None) == (dtype == torch.float16)
    assert_same_on_all_ranks(model.net.stem[2].running_mean)


@both_packages
def test_precisions_that_disagree_or_lose_the_master_weights(package):
    for ours, theirs in [("bf16", "16-mixed"), ("fp16", "bf16-mixed"), ("bf16", 32), ("fp32", "bf16-mixed")]:
        with pytest.raises(FsdpkitError, match=f"precision='{ours}', but Trainer\\(precision={theirs!r}\\)"):
            sharded_trainer(package, recipes.auto(precision=ours), precision=theirs)
    with pytest.raises(FsdpkitError, match="Did you mean 'bf16-mixed'"):
        sharded_trainer(package, precision="bf16-true")
    with pytest.raises(FsdpkitError, match="Did you mean 'timeout'"):
        recipes.auto().strategy(timeot=3)


@both_packages
def test_validate_test_and_predict(package):
    plain, model = fit_both(package, classifier_class(package))
    trainer = sharded_trainer(package)
    with torch.no_grad():
        images, labels = loader(1).dataset.tensors
        expected, loss = plain.eval().net(images), plain.loss((images, labels)).item()
    assert trainer.validate(model, loader(4), verbose=False)[0]["loss"] == pytest.approx(loss, abs=1e-4)
    assert trainer.test(model, loader(4), verbose=False)[0]["loss"] == pytest.approx(loss, abs=1e-4)
    predictions = torch.cat(trainer.predict(model, loader(4)))
    torch.testing.assert_close(predictions, expected[dist.get_rank() :: 2], atol=1e-4, rtol=0)
    assert fsdpkit.describe(model).ranks == 2


@both_packages
def test_checkpoints_resume_sharded_and_in_a_single_process(package, tmp_path):
    build, pl = classifier_class(package), importlib.import_module(package)
    uninterrupted, first = fit_both(package, build)[0], build()
    saver = pl.callbacks.ModelCheckpoint(tmp_path, monitor="loss", save_last=True)
    trainer = sharded_trainer(package, max_epochs=1, enable_checkpointing=True, callbacks=[saver])
    trainer.fit(first, my_half(), my_half())
    assert_same_weights(build.load_from_checkpoint(saver.best_model_path), first, tolerance=0)

    resumed, alone = build(), build()
    sharded_trainer(package).fit(resumed, my_half(), ckpt_path=saver.last_model_path)
    with single_trainer(package) as single:
        single.fit(alone, loader(8), ckpt_path=saver.last_model_path)
    assert_same_weights(uninterrupted, resumed)
    assert_same_weights(uninterrupted, alone)

    # Into a model that is sharded already.
    loss = trainer.test(resumed, my_half(), ckpt_path="best", verbose=False)[0]["loss"]
    assert loss == pytest.approx(saver.best_model_score.item())


@both_packages
def test_two_optimizers_with_manual_optimization(package):
    class Gan(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.automatic_optimization = False
            self.generator, self.critic = feed_forward(8), feed_forward(8)

        def training_step(self, batch, batch_idx):
            real = batch[0][:, 0]
            for_generator, for_critic = self.optimizers()
            self.toggle_optimizer(for_generator)
            fake = self.generator(real.flip(-1))
            self.manual_backward(F.softplus(-self.critic(fake)).mean())
            self.clip_gradients(for_generator, 0.01, "norm")
            for_generator.step()
            self.zero_grad()
            self.untoggle_optimizer(for_generator)

            for _ in range(2):
                fake = self.generator(real.flip(-1)).detach()
                self.manual_backward((F.softplus(self.critic(fake)) + F.softplus(-self.critic(real))).mean())
                nn.utils.clip_grad_norm_(self.critic.parameters(), 0.05)
                for_critic.step()
                for_critic.zero_grad()
                for parameter in self.critic.parameters():
                    parameter.data.clamp_(-0.2, 0.2)

        def configure_optimizers(self):
            return [torch.optim.SGD(part.parameters(), lr=1, momentum=0.5) for part in (self.generator, self.critic)]

    plain, model = fit_both(package, Gan)
    assert_same_weights(plain, model)
    sharded_trainer(package, recipes.auto()).fit(merged := Gan(), my_half())  # both networks in one unit
    assert_same_weights(plain, merged)


def test_layers_built_in_configure_model_with_metrics_and_a_summary():
    import torchmetrics

    class Late(classifier_class("lightning.pytorch")):
        example_input_array = property(lambda self: torch.zeros(2, 3, 8, 8))

        def configure_model(self):
            if not hasattr(self, "accuracy"):
                self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=5)
                self.net = copy.deepcopy(self.net)

        def forward(self, images):
            return self.net(images)

        def validation_step(self, batch, batch_idx):
            self.accuracy(self(batch[0]), batch[1])
            self.log("accuracy", self.accuracy)

    model = Late()
    trainer = sharded_trainer("lightning.pytorch", precision="bf16-mixed", enable_model_summary=True, max_epochs=1)
    trainer.fit(model, my_half(), my_half())
    assert 0 < trainer.callback_metrics["accuracy"] <= 1


def test_a_layer_among_the_saved_hyperparameters(tmp_path):
    class Wrapper(classifier_class("lightning.pytorch")):
        def __init__(self, net):
            super().__init__()
            self.save_hyperparameters()
            self.net = net

    model, trainer = Wrapper(StemAndPairs()), sharded_trainer("lightning.pytorch", max_epochs=1)
    for run in (trainer.fit, trainer.validate):
        run(model, my_half())
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        assert_same_weights(
            Wrapper.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=False), model, tolerance=0
        )


def test_a_second_trainer_keeps_the_first_ones_layout():
    model, plain_norms = classifier_class("lightning.pytorch")(), {"sync_batchnorm": False}
    sharded_trainer("lightning.pytorch", precision="bf16-mixed", **plain_norms).fit(model, my_half())
    assert sharded_trainer("lightning.pytorch", recipes.auto(), **plain_norms).test(model, my_half())[0]["loss"] > 0
    with pytest.raises(FsdpkitError, match="with precision='bf16-mixed'"):
        sharded_trainer("lightning.pytorch", **plain_norms).fit(model, my_half())
    with pytest.raises(FsdpkitError, match="with sync_batchnorm=False"):
        sharded_trainer("lightning.pytorch", precision="bf16-mixed").fit(model, my_half())


def test_logging_gradient_norms():
    from lightning.pytorch.utilities import grad_norm

    class Logging(classifier_class("lightning.pytorch")):
        def on_before_optimizer_step(self, optimizer):
            self.norms = grad_norm(self, 2) | {"by_hand": nn.utils.clip_grad_norm_(self.parameters(), 0.1)}
            self.log_dict(self.norms)

    plain, model = fit_both("lightning.pytorch", Logging)
    torch.testing.assert_close(model.norms, plain.norms, atol=1e-5, rtol=1e-4)
    assert_same_weights(plain, model)


def test_lightning_cli_builds_the_recipe_from_its_arguments(tmp_path):
    from lightning.pytorch.cli import LightningCLI

    strategy = {"class_path": "fsdpkit.recipes.lightning_cli.RecipeStrategy", "init_args": TIGHT}
    with patch("sys.argv", ["train.py"]):
        cli = LightningCLI(
            classifier_class("lightning.pytorch"),
            run=False,
            args=["--trainer.strategy.precision=bf16", "--trainer.strategy.keep_fp32=[net.stem]"],
            trainer_defaults=QUIET | {"devices": 2, "max_steps": 1, "strategy": strategy, "default_root_dir": tmp_path},
            save_config_callback=None,
        )
    cli.trainer.fit(cli.model, my_half())
    description = fsdpkit.describe(cli.model)
    assert (description.precision, description.fp32_modules) == ("bf16", ("net.stem",)) and len(description.units) > 2
