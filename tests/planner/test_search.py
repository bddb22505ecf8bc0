"""Plans against what happens when they are trained with, on virtual GPUs."""

import json
import random
import textwrap
from pathlib import Path

import pytest
import torch

import fsdpkit
from fsdpkit.cli.main import main
from fsdpkit.planner.search.workload import own_optimizers
from fsdpkit.simulator.outcome import Cause
from tests.planner import subjects

SUBJECTS = Path(subjects.__file__)
IN_EVERY_RUN = (1,)


def drawn(seed):
    """A model, a batch, and GPUs of about the size at which the layout is in question."""
    chance = random.Random(seed)
    count, width, depth = chance.choice([2, 4]), chance.choice([256, 512, 1024]), chance.randrange(4, 13)
    if seed % 3:
        shape = [chance.choice([1, 4, 16]), chance.choice([128, 512]), 16]
        model, need = f"encoder({width}, {depth})", depth * width * (240 * width + 40 * shape[0] * shape[1])
    else:
        shape = [chance.choice([2, 8]), 3, 64, 64]
        model, need = f"convnet({width // 2}, {depth})", depth * width * (45 * width + 4 * shape[0] * 64 * 64)
    return model, shape, f"{count}x{int(need * chance.uniform(0.25, 1.1)) // 2**20 + 64}MiB", count


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n in IN_EVERY_RUN else pytest.mark.slow) for n in range(24)]
)
def test_a_plan_trains_as_estimated_and_no_cheaper_layout_does(seed, simulate, tmp_path):
    model, shape, gpus, count = drawn(seed)
    advice = fsdpkit.make_plan(f"{SUBJECTS}:{model}", gpus, f"float32{shape}")

    def train(ranks, **options):
        return simulate(SUBJECTS, model, shape, json.dumps(options), gpus=gpus, ranks=ranks, shapes_only=True)

    print(f"{model} {shape} {gpus}: {advice.verdict}, {advice.best.title}")
    if advice.plan:
        advice.save(tmp_path / "plan.json")
        outcome = train(advice.best.ranks, plan=str(tmp_path / "plan.json"))
        assert outcome.failure is None
        for figure in ("peak_allocated", "peak_reserved"):
            seen, estimated = (max(getattr(gpu, figure) for gpu in gpus) for gpus in (outcome.usages, advice.best.gpus))
            print(f"  {figure} {seen / estimated - 1:+.2%}")
            assert seen == pytest.approx(estimated, rel=0.02)
    for cheaper in advice.rejected[-1:] if seed in IN_EVERY_RUN else advice.rejected:
        assert train(cheaper.ranks, **cheaper.options).failure.cause is Cause.MEMORY, cheaper.title
    assert advice.best.options["parallelism"] == "replicate" or advice.rejected[0].ranks == count


def test_the_command_plans_a_large_unet_and_writes_its_page(tmp_path, capsys):
    target, page = f"{SUBJECTS}:UNet", tmp_path / "plan.html"
    assert (
        main(["plan", target, "--gpus", "2 x 16GB", "--input", "fp32[1, 1, 192, 192, 192]", "--html", str(page)]) == 0
    )
    text = capsys.readouterr().out
    assert text.startswith("Fits") and "recipe = recipes.auto(" in text and "\n  replicate  " in text
    assert "<svg" in page.read_text() and "http" not in page.read_text()


def test_a_huge_vocabulary_is_named_when_nothing_fits(tmp_path, capsys):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 250_000, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    batch = ["input_ids=int64[16,1024]", "labels=long[16,1024]"]
    assert main(["plan", str(tmp_path), "--gpus", "2x16GiB", "--format", "json", "--input", *batch]) == 1
    answer = json.loads(capsys.readouterr().out)
    assert answer["verdict"] == "does-not-fit" and len(answer["devices"]) == 2
    assert "`lm_head`" in answer["remarks"][0] and f"batch of {answer['largest_batch']} " in answer["remarks"][1]


def test_a_script_gives_its_model_batch_loss_and_optimizer(tmp_path, simulate):
    (script := tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import torch
        from torch import nn
        model = nn.Sequential(nn.Embedding(100, 512), nn.Linear(512, 30_000)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for tokens in torch.randint(100, (3, 8, 256)):
            logits = model(tokens.cuda())
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.cuda().flatten())
            loss += 0.1 * model[1].weight.norm()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        """)
    )
    advice = fsdpkit.make_plan(script, "1x4GiB")
    assert "in fp32 with SGD" in advice.subject and advice.best.title == "replicate" and advice.largest_batch > 16
    expected = simulate(script, gpus="1x4GiB", shapes_only=True).usages[0].peak_allocated
    assert advice.best.fullest.peak_allocated == pytest.approx(expected, rel=0.02)


def test_a_script_with_two_optimizers_and_a_table_that_forward_caches(tmp_path):
    (script := tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import torch
        from torch import nn
        class Pair(nn.Module):
            def __init__(self):
                super().__init__()
                self.maker, self.critic, self.tables = nn.Linear(8, 8), nn.Linear(8, 1), {}
            def forward(self, x):
                return self.critic(self.maker(x + self.tables.setdefault("positions", x.new_ones(8)))).mean()
        model = Pair().cuda()
        first, second = torch.optim.SGD(model.maker.parameters()), torch.optim.Adam(model.critic.parameters())
        model.critic.requires_grad_(False)
        model(torch.ones(2, 8).cuda()).backward()
        first.step()
        """)
    )
    advice = fsdpkit.make_plan(script, "1x4GiB")
    assert advice.verdict == "fits" and "with SGD, Adam" in advice.subject and "first optimizer" in advice.remarks[0]


def test_adamw_stands_in_where_configure_optimizers_takes_arguments():
    class Model(torch.nn.Linear):
        def configure_optimizers(self, weight_decay):
            return torch.optim.SGD(self.parameters(), weight_decay=weight_decay)

    assert [type(optimizer) for optimizer in own_optimizers(Model(2, 2))] == [torch.optim.AdamW]


def test_a_model_in_hand_is_planned_and_left_alone():
    class Local(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    model = Local(2048, 2048)
    before = model.weight.clone()
    advice = fsdpkit.make_plan(model, "2x1GiB", example=torch.ones(4, 2048), precision="fp32")
    assert (advice.verdict, advice.plan.options["parallelism"]) == ("fits", "replicate")
    assert torch.equal(model.weight, before) and model.weight.grad is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py:Net"], "no file missing.py"),
        ([f"{SUBJECTS}:Unet"], "Did you mean 'UNet'"),
        ([f"{SUBJECTS}", "--input", "fp32[2]"], "brings its own batch"),
        ([f"{SUBJECTS}:UNet", "--input", "2,3"], "Write float32[2,3,224,224]"),
        ([f"{SUBJECTS}:UNet", "--save", "nowhere/plan.json"], "folder that exists"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    assert main(["plan", "--gpus", "2", *arguments]) == 2
    assert message in capsys.readouterr().err
