"""What scripts do to a model's weights and gradients. Each function takes the `Run`, and may note what it reads."""

import copy
import io
import types

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrize, prune

from tests.runtime.programs.models import WIDTH

BEFORE_RECIPE, AFTER_RECIPE, ON_GRADIENTS, ON_WEIGHTS = [], [], [], []


def listed_in(edits):
    return lambda function: edits.append(function) or function


before_recipe, after_recipe = listed_in(BEFORE_RECIPE), listed_in(AFTER_RECIPE)
on_gradients, on_weights = listed_in(ON_GRADIENTS), listed_in(ON_WEIGHTS)


def mask_for(run, tensor):
    return (torch.arange(tensor.numel(), device=run.device) % 3 > 0).view(tensor.shape)


@before_recipe
def keep_a_list(run):
    weights = list(run.model.parameters())
    run.after_backward.append(lambda: run.note(nn.utils.clip_grad_norm_(weights, 0.3)))


@before_recipe
def keep_a_state_dict_entry(run):
    row = run.stack.head.bias.detach()[1:4]
    if run.device.type == "cpu":  # a move to a GPU parts it from the weight
        run.after_step.append(lambda: (run.note(row.clone()), row.mul_(0.5)))


@before_recipe
def hook_and_remove_it_later(run):
    if (weight := run.stack.head.bias).requires_grad:
        handle = weight.register_hook(lambda gradient: 3 * gradient)
        run.after_step.append(handle.remove)


@before_recipe
def keep_a_plain_average(run):
    average = [nn.Parameter(weight.detach().clone().to(run.device)) for weight in run.model.parameters()]
    weights = list(run.model.parameters())

    def update():
        for shadow, weight in zip(average, weights, strict=True):
            shadow.data.mul_(0.5).add_(weight.data.to(run.device), alpha=0.5)
        average[0].data = weights[0].data.clone().to(run.device)
        run.note(*(shadow.detach().clone() for shadow in average[:3]))

    run.after_step.append(update)


@after_recipe
def initialise_from_each_ranks_own_seed(run):
    if run.device.type == "cpu":  # each GPU has a generator of its own
        torch.manual_seed(run.rank)
        nn.init.orthogonal_(run.stack.blocks[1].inner[0].weight)
        run.stack.blocks[3].inner[2].reset_parameters()
        run.stack.norm.weight.data.normal_(1, 0.1)


@after_recipe
def initialise_by_hand(run):
    block = run.stack.blocks[1].inner
    nn.init.eye_(block[0].weight), nn.init.constant_(block[0].bias[2:5], 0.5)
    block[2].weight.data.fill_diagonal_(0.3)
    block[2].bias.data = torch.linspace(-1, 1, WIDTH, device=run.device)


@after_recipe
def replace_a_forward(run):
    def forward(self, x):
        weight = self.inner[0].weight
        weight = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        return self.inner[2](torch.tanh(self.norm(x) @ weight.T))

    block = run.stack.blocks[1]
    block.forward = types.MethodType(forward, block)


@after_recipe
def wrap_the_forward(run):
    earlier, stack = run.model.forward, run.stack
    run.model.forward = lambda x: earlier(x) + x @ stack.blocks[0].inner[0].weight[:WIDTH]


@after_recipe
def replace_a_layer(run):
    torch.manual_seed(run.rank)
    run.stack.blocks[1].inner[2] = nn.Linear(2 * WIDTH, WIDTH).to(run.device)


@after_recipe
def prune_a_layer(run):
    prune.l1_unstructured(run.stack.blocks[1].inner[2], "weight", 0.25)


@after_recipe
def parametrise_a_layer(run):
    parametrize.register_parametrization(run.stack.blocks[3].inner[2], "weight", nn.Tanh())


@after_recipe
def mask_gradients_in_hooks(run):
    for weight in run.trainable()[:4]:
        weight.register_hook(lambda gradient: gradient * mask_for(run, gradient).to(gradient.device))


@after_recipe
def keep_views(run):
    weight = run.stack.blocks[1].inner[0].weight
    column, flat = weight.data[:, 1], weight.detach().view(-1)
    run.after_step.append(lambda: (column.mul_(0.5), run.note(flat.clone())))


@after_recipe
def keep_a_sharded_average(run):
    average = torch.optim.swa_utils.AveragedModel(run.stack.blocks[0], use_buffers=True)
    run.after_step.append(lambda: average.update_parameters(run.stack.blocks[0]))
    run.after_step.append(lambda: run.note(average(run.same_batch()).detach()))


@on_gradients
def clip_by_norm(run):
    run.note(nn.utils.clip_grad_norm_(run.model.parameters(), 0.2, run.random.choice([1, 2, 3, torch.inf])))


@on_gradients
def clip_by_value(run):
    nn.utils.clip_grad_value_(run.model.parameters(), 0.01, foreach=run.random.choice([None, False]))


@on_gradients
def clip_by_hand(run):
    norm = torch.stack([gradient.norm() for gradient in run.gradients()]).norm()
    for weight in run.with_gradients():
        weight.grad.data = weight.grad.data / (1 + norm)


@on_gradients
def log_statistics(run):
    gradients = run.gradients()
    run.note(sum(gradient.square().sum() for gradient in gradients), max(float(g.abs().max()) for g in gradients))
    run.note(torch.cat([gradient.flatten() for gradient in gradients]).std(), gradients[0].mean(), gradients[-1].min())
    run.note(all(gradient.isfinite().all() for gradient in gradients), gradients[0].cpu().numpy())


@on_gradients
def mask_gradients(run):
    for gradient in run.gradients():
        gradient.mul_(mask_for(run, gradient))


@on_gradients
def zero_some_rows(run):
    for gradient in run.gradients():
        if gradient.ndim == 2:
            gradient[1:3].zero_()
            gradient[:, 0] = 0
            gradient[gradient > 0.05] *= 0.5


@on_gradients
def centre_gradients(run):
    for weight in run.with_gradients():
        if weight.ndim > 1:
            weight.grad = weight.grad - weight.grad.mean(1, keepdim=True)


@on_gradients
def decay_with_gradients_on(run):
    for weight in run.with_gradients()[:3]:
        weight.grad += 0.1 * weight


@on_gradients
def average_by_hand(run):
    for gradient in run.gradients()[:3] if run.is_parallel else ():
        dist.all_reduce(gradient)
        gradient /= dist.get_world_size()


@on_gradients
def drop_a_gradient(run):
    run.with_gradients()[-1].grad = None


@on_weights
def swap_in_an_average(run):
    weights = list(run.model.parameters())
    shadows, backups = [0.5 * weight.data.clone() for weight in weights], [weight.data for weight in weights]
    for weight, shadow in zip(weights, shadows, strict=True):
        weight.data = shadow
    with torch.no_grad():
        run.note(run.stack.blocks[0](run.same_batch()))
    for weight, backup in zip(weights, backups, strict=True):
        weight.data = backup


@on_weights
def clamp_weights(run):
    for weight in run.model.parameters():
        weight.data.clamp_(-0.3, 0.9)


@on_weights
def write_at_indices(run):
    layer = run.stack.blocks[0].inner[0]
    with torch.no_grad():
        layer.weight[0] = 0
        layer.weight[[1, 9]] = layer.weight[[9, 1]]
        layer.weight.T[2].add_(0.1)
        first, second = layer.bias.chunk(2)
        first.copy_(second * 0.5)


@on_weights
def constrain_norms(run):
    weight = run.stack.blocks[0].inner[2].weight
    weight.data = torch.renorm(weight.data, 2, 0, 0.5)
    weight.data.div_(weight.data.norm(dim=0).clamp(min=0.3))


@on_weights
def go_through_a_vector(run):
    weights = list(run.stack.blocks[1:].parameters())
    vector = nn.utils.parameters_to_vector(weights).detach()
    nn.utils.vector_to_parameters(vector * 0.9, weights)


@on_weights
def go_through_numpy(run):
    weight = run.stack.blocks[0].inner[0].weight
    run.note(weight.detach().cpu().numpy().copy(), weight[0].tolist(), weight[1, 2].item())
    weight.data.copy_(torch.from_numpy(weight.detach().cpu().numpy() * 0.9))
    if run.device.type == "cpu":
        weight.data.numpy()[::5] = 0.1


@on_weights
def go_through_a_file(run):
    torch.save(run.model.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    run.model.load_state_dict(
        {name: 0.9 * value if value.is_floating_point() else value for name, value in state.items()}
    )


@on_weights
def rewind(run):
    best = copy.deepcopy(run.model.state_dict())
    with torch.no_grad():
        torch._foreach_mul_(list(run.model.parameters()), 0.0)
    run.model.load_state_dict(best)


@on_weights
def look_at_weights(run):
    weight = run.stack.blocks[0].inner[0].weight
    run.note(torch.linalg.svdvals(weight.detach()), weight.abs().median(), (weight > 0).sum(), len(weight))
    run.note(torch.equal(weight, weight.clone()), torch.tensor([weight.sum().item()]), f"{weight.max():.2f}" and 1)


@on_weights
def freeze_or_unfreeze(run):
    layer = run.stack.blocks[3].inner[2]
    layer.requires_grad_(not layer.bias.requires_grad)


@on_weights
def copy_one_weight_to_another(run):
    first, second = (run.stack.blocks[index].inner[2] for index in (0, 1))
    second.bias.data = first.bias.data.clone()
    torch.add(first.bias.data, 0.1, out=first.bias.data)
