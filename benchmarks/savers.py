"""Each kind of save, as jobs that can be killed or raced, and a way to read back which steps a checkpoint holds.

Before a save, every weight and moment is set to the step's number, so that a mixture of two saves shows.
"""

import contextlib
import json
import logging
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import lightning
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from torch import nn

import fsdpkit
from fsdpkit import recipes
from fsdpkit.integrations import transformers_trainer  # noqa: F401  (imported once, and not by each forked job)

torch.set_num_threads(1)  # threads do not survive a fork
FORK = multiprocessing.get_context("fork")
RECIPE = recipes.auto()


def build(width, prepare=lambda model: model):
    model = prepare(nn.Sequential(*(nn.Linear(width, width) for _ in range(8))))
    return model, torch.optim.SGD(model.parameters(), momentum=0.9)


@torch.no_grad()
def mark(optimizer, step):
    for weight in optimizer.param_groups[0]["params"]:
        optimizer.state[weight] = {"momentum_buffer": weight.fill_(step).clone()}


def numbers(*values):
    """The distinct numbers in tensors and in dicts of them."""
    found = set()
    for value in values:
        found |= numbers(*value.values()) if isinstance(value, dict) else {value.min().item(), value.max().item()}
    return found


# Each of these saves once for each of `steps`, and asks for the next step only when that save is over.


def plain(save):
    def run(path, width, steps):
        model, optimizer = build(width, RECIPE.apply)
        for step in steps:
            mark(optimizer, step)
            save(path, model, optimizer, step)

    return run


def save_in_background(path, model, optimizer, step):
    future = fsdpkit.save_async(path, model, optimizer, step=step)
    mark(optimizer, -1)  # training goes on
    future.result()


def export_shards(path, model, _optimizer, step):
    """The number of files changes from step to step."""
    size = sum(weight.numel() * 4 for weight in model.parameters())
    fsdpkit.export(model, path, max_shard_size=size // (1 + step % 3))


def run_accelerate(path, width, steps):
    accelerator = RECIPE.accelerator()
    _, optimizer = accelerator.prepare(*build(width))
    for accelerator.step in steps:
        mark(optimizer, accelerator.step)
        accelerator.save_state(path, safe_serialization=accelerator.step % 3 > 0)


def run_fabric(path, width, steps):
    fabric = lightning.Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=RECIPE.strategy())
    fabric.launch()
    model, optimizer = fabric.setup(*build(width))
    for step in steps:
        mark(optimizer, step)
        fabric.save(path, {"state_dict": model, "optimizer": optimizer})


def run_lightning(path, width, steps):
    model, optimizer = build(width)

    class Module(lightning.LightningModule):
        def configure_optimizers(self):
            return optimizer

        def training_step(self, _batch):
            for step in steps:
                mark(optimizer, step)
                self.trainer.save_checkpoint(path)

    (module := Module()).model = model
    options = {"accelerator": "cpu", "devices": dist.get_world_size(), "max_epochs": 1, "barebones": True}
    lightning.Trainer(strategy=RECIPE.strategy(), **options).fit(module, [0])


def run_transformers(path, width, steps):
    """Two steps in a row share a `checkpoint-N`, so that saves both replace a folder and rotate one away."""
    model, optimizer = build(width)

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input"]).sum() * 0

    class Marking(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            mark(optimizer, step := next(steps))
            state.global_step, state.log_history, control.should_save = step // 2 + 1, [{"mark": step}], True

    arguments = transformers.TrainingArguments(
        path, use_cpu=True, max_steps=10**9, save_total_limit=1, logging_strategy="no", disable_tqdm=True
    )
    data = [{"input": torch.zeros(width)}] * 1000
    options = {"train_dataset": data, "optimizers": (optimizer, None), "callbacks": [Marking()]}
    RECIPE.trainer(model, arguments, trainer_class=Trainer, **options).train()


# Each of these gives the numbers in each checkpoint that there is, the newest last.


def read_save(path, width):
    model, optimizer = build(width)
    return [{fsdpkit.load(path, model, optimizer)["step"]} | numbers(model.state_dict(), optimizer.state)]


def read_export(path, width):
    """As other programs would, which may find no model but never a mixed one, and then as fsdpkit does."""
    index, model = path / "model.safetensors.index.json", build(width)[0]
    with contextlib.suppress(FileNotFoundError):
        names = json.loads(index.read_text())["weight_map"].values() if index.exists() else ["model.safetensors"]
        files = [path] if path.is_file() else [path / name for name in set(names)]
        assert len(numbers(*map(safetensors.torch.load_file, files))) == 1
    fsdpkit.load(path, model)
    return [numbers(model.state_dict())]


def read_accelerate(path, width):
    accelerator = RECIPE.accelerator()
    model, optimizer = accelerator.prepare(*build(width))
    accelerator.load_state(path)
    moments = [state["momentum_buffer"].to_local() for state in optimizer.state.values()]
    assert len(moments) == 16
    return [{accelerator.step} | numbers(fsdpkit.full_state_dict(model), *moments)]


def read_lightning(path, _width):
    saved = torch.load(path, weights_only=False)
    return [numbers(saved["state_dict"], (saved.get("optimizer") or saved["optimizer_states"][0])["state"])]


def read_transformers(path, width):
    found = []
    for folder in sorted(path.glob("checkpoint-*"), key=lambda folder: int(folder.name.partition("-")[2])):
        fsdpkit.load(folder, model := build(width)[0])
        step = json.loads((folder / "trainer_state.json").read_text())["log_history"][0]["mark"]
        found.append({step} | numbers(model.state_dict(), torch.load(folder / "optimizer.pt")["state"]))
        assert list(folder.glob("rng_state*.pth"))
    return found


KINDS = {  # the name of what is saved, and how it is written and read
    "save": ("run", plain(lambda path, *parts: fsdpkit.save(path, *parts[:2], step=parts[2])), read_save),
    "save_async": ("run", plain(save_in_background), read_save),
    "export-file": ("model.safetensors", plain(lambda path, model, *_: fsdpkit.export(model, path)), read_export),
    "export-folder": ("model", plain(export_shards), read_export),
    "accelerate": ("state", run_accelerate, read_accelerate),
    "lightning": ("last.ckpt", run_lightning, read_lightning),
    "fabric": ("last.ckpt", run_fabric, read_lightning),
    "transformers": ("output", run_transformers, read_transformers),
}


class Job:
    """Forked ranks on loopback that run `work(tasks)`, and answer each task by asking for the next."""

    def __init__(self, work, ranks, folder):
        store = Path(tempfile.mkdtemp(dir=folder), "store")
        self.lines, self.ranks = [], []
        for rank in range(ranks):
            ours, theirs = FORK.Pipe()
            self.lines.append(ours)
            self.ranks.append(FORK.Process(target=self._serve, args=(work, rank, ranks, store, theirs), daemon=True))
            self.ranks[-1].start()
            theirs.close()
        self.wait()

    @staticmethod
    def _serve(work, rank, ranks, store, line):
        os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")  # never opened, since the store is a file
        logging.disable(), warnings.simplefilter("ignore")
        for stream in (1, 2):  # the libraries' greetings, and a survivor's lament
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)

        def tasks():
            while True:
                line.send(None)
                yield line.recv()

        try:
            dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
            work(tasks())
        except BaseException:
            line.send(traceback.format_exc())

    def give(self, task):
        for line in self.lines:
            line.send(task)

    def wait(self):
        """Raises EOFError if a rank has died."""
        for line in self.lines:
            assert line.poll(120), "the job hangs"
            assert (failure := line.recv()) is None, failure

    def end(self):
        for rank in self.ranks:
            rank.kill()
            rank.join()


class Subject:
    """One kind of save, in a folder of its own, with a process that checks what is there."""

    def __init__(self, kind, width, folder):
        name, self._run, read = KINDS[kind]
        self.path, self._width, self._folder = Path(folder, "saves", name), width, folder

        def check(tasks):
            for allowed in tasks:
                found = read(self.path, width)
                assert found and all(len(steps) == 1 for steps in found), f"{kind} left steps {found}"
                assert found[-1] <= allowed, f"{kind} left step {found[-1]}, and not one of {allowed}"

        self._checker = Job(check, 1, folder)

    def start(self, ranks, watch=lambda steps: steps):
        return Job(lambda steps: self._run(self.path, self._width, watch(steps)), ranks, self._folder)

    def assert_holds_one_of(self, *steps):
        self._checker.give(set(steps))
        self._checker.wait()

    def litter(self):
        folders = [os.path.join(top, name) for top, names, _ in os.walk(self.path.parent) for name in names]
        saves = [folder for folder in folders if os.path.basename(folder).startswith("fsdpkit-shards-")]
        return [*(folder for folder in folders if folder.endswith("partial")), *saves[:-1]]

    def close(self):
        self._checker.end()


@contextlib.contextmanager
def subject_of(kind, width):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Subject(kind, width, folder)) as subject:
        yield subject
