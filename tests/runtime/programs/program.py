"""Draw a program from a seed, and run it under a recipe and in one process on the whole batch."""

import contextlib
import logging
import random
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

import fsdpkit
from fsdpkit import recipes
from fsdpkit.runtime.distributed.ranks import default_device
from tests.parity import TIGHT, autocast
from tests.runtime.programs import edits, loops, models

STEPS, ROWS = 3, 2
LAYOUTS = {
    "shard": {"parallelism": "shard"},
    "shard, tight": TIGHT,
    "shard, checkpointed": TIGHT | {"activation_checkpointing": True},
    "shard, offloaded": TIGHT | {"cpu_offload": True},
    "shard, a copy on each rank": {"shard_ranks": 1},
    "replicate": {"parallelism": "replicate"},
    "split": {"parallelism": "split", "stages": 2},
}
# In bf16 each rank rounds its own gradient. The steps are small there, so that lost digits of a weight still show.
RATE = {"fp32": 0.02, "bf16": 2e-4}
TOLERANCE = {"fp32": 2e-5, "bf16": 1e-4}


@dataclass(frozen=True)
class Program:
    seed: int
    model: Any
    layout: str
    precision: str
    optimizer: str
    builds_optimizer_early: bool
    steps_in_backward: bool
    loop: Any
    edits: tuple

    def __str__(self):
        names = [getattr(part, "__name__", part) for part in (*list(vars(self).values())[:-1], *self.edits)]
        return ", ".join(map(str, names))


def draw(seed):
    choose = random.Random(seed)
    precision = choose.choice(["fp32"] * 3 + ["bf16"])
    kinds = (edits.BEFORE_RECIPE, edits.AFTER_RECIPE, edits.ON_GRADIENTS, edits.ON_WEIGHTS, edits.ON_WEIGHTS)
    return Program(
        seed,
        model := choose.choice([*models.MODELS, *models.MORE_MODELS, models.MomentumTeacher]),
        choose.choice([*LAYOUTS, "replicate", "split"]),
        precision,
        choose.choice(list(loops.OPTIMIZERS if precision == "fp32" else loops.LINEAR_OPTIMIZERS)),
        choose.random() < 0.3,
        # One process would step these two models' shared weights in the middle of a backward that still needs them.
        choose.random() < 0.08 and model not in (models.OwnCheckpointing, models.TiedThroughData),
        choose.choice(loops.LOOPS),
        tuple(choose.choice(kind) for kind in kinds if choose.random() < 0.5),
    )


@dataclass
class Run:
    """The variables of a script."""

    program: Program
    is_parallel: bool
    model: Any = None
    notes: list = field(default_factory=list)
    after_backward: list = field(default_factory=list)
    after_step: list = field(default_factory=list)

    def __post_init__(self):
        self.device, self.lr = default_device(), RATE[self.program.precision]
        self.rank = dist.get_rank() if self.is_parallel else 0
        self.random, self.data = random.Random(self.program.seed), torch.Generator().manual_seed(self.program.seed)

    @property
    def stack(self):
        return getattr(self.model, "student", self.model)

    def same_batch(self):
        return torch.randn(dist.get_world_size() * ROWS, 3, models.WIDTH, generator=self.data).to(self.device)

    def batch(self):
        whole = self.same_batch()
        return whole.split(ROWS)[self.rank].clone() if self.is_parallel else whole

    def autocast(self):
        return autocast(self.program.precision)

    def no_sync(self):
        return self.model.no_sync() if self.is_parallel else contextlib.nullcontext()

    def autocast_unless_left_to_the_recipe(self):
        return contextlib.nullcontext() if self.is_parallel and self.program.seed % 2 else self.autocast()

    def forward(self, batch):
        with self.autocast_unless_left_to_the_recipe():
            return self.model(batch)

    def loss(self, batch=None):
        output = self.forward(self.batch() if batch is None else batch).float()
        return (output.tanh() - 0.3).square().mean()

    def trainable(self):
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def with_gradients(self):
        return [weight for weight in self.model.parameters() if weight.grad is not None]

    def gradients(self):
        return [weight.grad for weight in self.with_gradients()]

    def note(self, *values):
        for value in values:
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value
            self.notes.append(torch.as_tensor(whole).detach().cpu().double())

    def edit(self, kind):
        for edit in self.program.edits:
            if edit in kind:
                edit(self)


def train(program, is_parallel):
    run = Run(program, is_parallel)
    torch.manual_seed(program.seed)
    run.model = program.model()
    run.edit(edits.BEFORE_RECIPE)
    build = loops.OPTIMIZERS[program.optimizer]
    is_early = program.builds_optimizer_early and "Adagrad" not in program.optimizer  # whose state a move leaves behind
    optimizer = build(run.model.parameters(), run.lr) if is_early else None
    if is_parallel:
        recipes.auto(precision=program.precision, **LAYOUTS[program.layout]).apply(run.model)
    else:
        run.model.to(run.device)
    run.edit(edits.AFTER_RECIPE)
    optimizer = optimizer or build(run.model.parameters(), run.lr)
    if program.steps_in_backward:
        step_in_backward(run, build)
    for _ in range(STEPS):
        if program.steps_in_backward:
            run.loss().backward()
        else:
            program.loop(run)
            run.edit(edits.ON_GRADIENTS)
            for action in run.after_backward:
                action()
            optimizer.step()
            optimizer.zero_grad(set_to_none=run.random.random() < 0.7)
        run.edit(edits.ON_WEIGHTS)
        for action in run.after_step:
            action()
    state = fsdpkit.full_state_dict(run.model)
    return {name: value.double() for name, value in state.items()}, run.notes


def step_in_backward(run, build):
    optimizers = {weight: build([weight], run.lr) for weight in run.trainable()}

    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad(set_to_none=True)

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(step)


def check(program):
    """Returns "same", "refused", or "invalid" if one process cannot run it either. Raises if the two differ."""
    with warnings.catch_warnings(), _quiet():
        warnings.simplefilter("ignore")
        try:
            expected = train(program, is_parallel=False)
        except Exception:
            return "invalid"
        try:
            actual = train(program, is_parallel=True)
        except fsdpkit.FsdpkitError as error:
            return f"refused: {error}"
    tolerance = TOLERANCE[program.precision]
    torch.testing.assert_close(actual[0], expected[0], atol=tolerance, rtol=0)
    # What the script read is compared loosely in bf16, since activations and gradients are among it.
    atol, rtol = (1e-4, 1e-3) if program.precision == "fp32" else (0.02, 0.05)
    torch.testing.assert_close(actual[1], expected[1], atol=atol, rtol=rtol)
    return "same"


@contextlib.contextmanager
def _quiet():
    logging.disable(logging.INFO)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
