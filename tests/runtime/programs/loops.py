"""Ways to get from a batch to gradients, and from gradients to new weights."""

import contextlib

import torch
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from tests.runtime.programs.models import WIDTH


def plain_backward(run):
    run.loss().backward()


def accumulation(run):
    for _ in range(2):
        with run.no_sync():
            run.loss().backward()
    run.loss().backward()


def accumulation_that_is_looked_at(run):
    with run.no_sync():
        run.loss().backward()
        run.note(torch.nn.utils.clip_grad_norm_(run.model.parameters(), 0.1))
        held = run.gradients()[0]
        run.loss().backward()
    held.mul_(0.5)
    run.loss().backward()


def accumulation_that_is_discarded(run):
    with run.no_sync():
        run.loss().backward()
    run.model.zero_grad(set_to_none=run.random.random() < 0.5)
    run.loss().backward()


def accumulation_that_never_syncs(run):
    with run.no_sync():
        run.loss().backward()


def backward_that_raises(run):
    def fail(_gradient):
        raise torch.OutOfMemoryError

    batch = run.batch().requires_grad_()
    batch.register_hook(fail)
    with contextlib.suppress(torch.OutOfMemoryError):
        run.loss(batch * 1).backward()
    run.model.zero_grad()
    run.loss().backward()


def two_forwards(run):
    (run.loss() + 0.5 * run.loss()).backward()


def two_backwards(run):
    loss = run.loss()
    loss.backward(retain_graph=True)
    (0.5 * loss).backward()


def chosen_inputs(run):
    run.loss().backward(inputs=run.trainable()[::2])


def penalties(run):
    loss, weights = run.loss(), run.trainable()
    # Not around zero, where a bias whose true gradient is zero would take the sign of its rounding errors.
    l1, l2 = (
        sum((weight - 0.123).abs().sum() for weight in weights),
        torch.stack([weight.norm() for weight in weights]).sum(),
    )
    gram = (weight := run.stack.blocks[0].inner[0].weight).T @ weight
    (loss + 1e-3 * l1 + 1e-2 * l2 + (gram - torch.eye(WIDTH, device=run.device)).square().mean()).backward()


def head_in_the_script(run):
    weight = run.stack.blocks[0].inner[2].weight
    whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
    output = run.forward(run.batch()).float()
    ((output @ whole).tanh().mean() + torch.nn.functional.linear(output, weight[:, :WIDTH]).square().mean()).backward()


def children_by_hand(run):
    with run.autocast():
        loss = run.stack.blocks[1].inner(run.stack.blocks[0](run.batch())).float().square().mean()
    loss.backward()


def gradients_assigned(run):
    weights = run.trainable()
    for weight, gradient in zip(weights, torch.autograd.grad(run.loss(), weights, allow_unused=True), strict=True):
        weight.grad = gradient


def update_from_autograd_grad(run):
    weights = run.trainable()
    gradients = torch.autograd.grad(run.loss(), weights, materialize_grads=True)
    with torch.no_grad():
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= run.lr * gradient
    run.loss().backward()


def penalty_on_gradients(run):
    block = run.stack.blocks[1]
    weights = [weight for weight in block.parameters() if weight.requires_grad]
    with run.autocast():
        loss = block(run.same_batch()).float().square().mean()
    gradients = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
    (loss + sum(gradient.square().sum() for gradient in gradients)).backward()


def with_other_weights(run):
    block = run.stack.blocks[0]
    weights = {name: 1.1 * weight for name, weight in block.named_parameters()}
    with run.autocast():
        loss = functional_call(block, weights, run.batch()).float().square().mean()
    (loss + run.loss()).backward()


def checkpointed_as_a_whole(run):
    with run.autocast_unless_left_to_the_recipe():
        output = checkpoint(run.model, run.batch().requires_grad_(), use_reentrant=run.random.random() < 0.5)
    output.float().tanh().mean().backward()


def with_a_scaler(run):
    scaler = torch.amp.GradScaler(run.device.type, init_scale=8)
    scaler.scale(run.loss()).backward()
    scaler.unscale_(torch.optim.SGD(run.model.parameters()))


def sharpness_aware(run):
    run.loss().backward()
    norm = torch.stack([gradient.norm() for gradient in run.gradients()]).norm()
    steps = {weight: weight.grad * (0.02 / (norm + 1e-3)).to(weight) for weight in run.with_gradients()}
    with torch.no_grad():
        for weight, step in steps.items():
            weight.add_(step)
    run.model.zero_grad()
    run.loss().backward()
    for weight, step in steps.items():
        weight.data.sub_(step)


def evaluation_between(run):
    loss = run.loss()
    with run.random.choice([torch.no_grad, torch.inference_mode])(), run.autocast():
        run.note(run.stack.blocks[0](run.same_batch()).float().clone())
    loss.backward()


LOOPS = [
    *[plain_backward] * 3,
    accumulation,
    accumulation_that_is_looked_at,
    accumulation_that_is_discarded,
    accumulation_that_never_syncs,
    backward_that_raises,
    two_forwards,
    two_backwards,
    chosen_inputs,
    penalties,
    head_in_the_script,
    children_by_hand,
    gradients_assigned,
    update_from_autograd_grad,
    penalty_on_gradients,
    with_other_weights,
    sharpness_aware,
    checkpointed_as_a_whole,
    with_a_scaler,
    evaluation_between,
]


class ByHand:
    """No torch optimizer at all."""

    def __init__(self, weights, lr):
        self.weights, self.lr, self.velocities = list(weights), lr, {}

    def step(self):
        for weight in self.weights:
            if weight.grad is not None:
                self.velocities[weight] = 0.5 * self.velocities.get(weight, 0) + weight.grad.data
                weight.data -= self.lr * self.velocities[weight]

    def zero_grad(self, set_to_none):
        for weight in self.weights:
            weight.grad = None


class Factored(torch.optim.Optimizer):
    """Its state is not shaped like its weights, and it looks across them."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        weights = [weight for weight in self.param_groups[0]["params"] if weight.grad is not None]
        total = sum(weight.grad.square().sum() for weight in weights).sqrt()
        for weight in weights:
            gradient = weight.grad.reshape(len(weight) if weight.ndim else 1, -1)
            rows = self.state[weight].setdefault("rows", gradient.new_ones(len(gradient), 1))
            rows.lerp_(gradient.square().mean(1, keepdim=True), 0.1)
            weight.sub_((gradient / rows.sqrt() / (1 + total)).view_as(weight), alpha=self.param_groups[0]["lr"])


def stock(name, **options):
    # A large epsilon, or rounding in gradients that are truly zero would be blown up to whole steps.
    return lambda weights, lr: getattr(torch.optim, name)(weights, lr=lr, **options)


LINEAR_OPTIMIZERS = {
    "SGD": stock("SGD", momentum=0.9, weight_decay=0.1),
    "SGD, foreach": stock("SGD", momentum=0.9, nesterov=True, foreach=True),
    "SGD, fused": stock("SGD", weight_decay=0.1, fused=True),
    "ASGD": stock("ASGD"),
    "by hand": ByHand,
    "factored": Factored,
}
OPTIMIZERS = LINEAR_OPTIMIZERS | {
    "AdamW": stock("AdamW", eps=1e-2),
    "AdamW, foreach": stock("AdamW", eps=1e-2, amsgrad=True, foreach=True),
    "Adam, fused": stock("Adam", eps=1e-2, fused=True),
    "Adagrad": stock("Adagrad", eps=1e-2),
    "Adadelta": stock("Adadelta", foreach=True),
    "Adamax": stock("Adamax", eps=1e-2),
    "NAdam": stock("NAdam", eps=1e-2, foreach=True),
    "RAdam": stock("RAdam", eps=1e-2),
    "RMSprop": stock("RMSprop", eps=1e-1, centered=True, momentum=0.5),
    "Adafactor": stock("Adafactor", eps=(1e-2, 1e-3)),
}
