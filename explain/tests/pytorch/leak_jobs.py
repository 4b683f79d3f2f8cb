"""Jobs that leak and jobs that do not, recorded by PyTorch itself: `python leak_jobs.py FOLDER cuda|cpu [JOB...]`.

On `cuda`, which may be the test double, each is saved as snapshots. On `cpu` it is saved as profiler traces.
"""

import collections
import contextlib
import gc
import logging
import random
import sys
import tempfile
from pathlib import Path

import lightning
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH = 500, 64
device = "cpu"
# What a job leaks. It is emptied after each recording.
kept = []

# Each job, and for one that leaks, the functions in which the leaked buffers are made.
JOBS = {}


def job(*leaks_from):
    def add(work):
        JOBS[work.__name__] = (work, [work.__name__ if name == "here" else name for name in leaks_from])
        return work

    return add


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self, layers=4, reentrant=None):
        super().__init__()
        self.embed, self.head = nn.Linear(8, WIDTH, bias=False), nn.Linear(WIDTH, WORDS, bias=False)
        self.blocks, self.reentrant = nn.ModuleList(Block() for _ in range(layers)), reentrant

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


def batch(rows=512):
    return torch.ones(rows, 8, device=device)


def training(steps, rows=lambda: 512, every=1, **settings):
    """Gives the model, and each step's output."""
    model = Net(**settings).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        output = model(batch(rows()))
        output.square().mean().backward()
        if step % every == 0:
            optimizer.step()
            optimizer.zero_grad()
        yield step, model, output


def finish(steps):
    collections.deque(steps, maxlen=0)


@torch.no_grad()
def evaluate(model, batches=3):
    return [model(batch()) for _ in range(batches)]


def with_trainer(after_forward):
    class Model(Net):
        def forward(self, x):
            output = super().forward(x)
            after_forward(output)
            return {"loss": output.square().mean()}

    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=8,
            per_device_train_batch_size=4,
            use_cpu=device == "cpu",
            report_to=[],
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        transformers.Trainer(Model(), settings, train_dataset=[{"x": torch.ones(128, 8)}] * 32).train()


def with_lightning(after_forward):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, x, _):
            output = self.net(x)
            after_forward(output)
            return output.square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    data = torch.utils.data.DataLoader(torch.ones(8 * 512, 8), batch_size=512)
    lightning.Trainer(accelerator=device, devices=1, max_epochs=1, **quiet).fit(Module(), data)


@job()
def plain():
    finish(training(8))


@job()
def one_step():
    finish(training(1, layers=12))


@job()
def batches_of_any_length():
    chance = random.Random(1)
    finish(training(12, rows=lambda: chance.randint(100, 900)))


@job()
def accumulated_gradients():
    finish(training(12, every=4))


@job()
def the_last_few_outputs():
    last = collections.deque(maxlen=5)
    for _, _, output in training(14):
        last.append(output.detach())


@job()
def outputs_until_the_epoch_ends():
    for step, _, output in training(14):
        kept.append(output.detach())
        if step % 4 == 0:
            kept.clear()


@job()
def epochs_with_evaluation():
    for step, model, _ in training(12):
        if step % 4 == 0:
            evaluate(model)


@job()
def checkpoints():
    finish(training(6, reentrant=False))


@job()
def one_step_with_checkpoints():
    finish(training(1, layers=12, reentrant=False))


@job()
def one_step_with_reentrant_checkpoints():
    finish(training(1, layers=12, reentrant=True))


@job()
def one_forward_pass():
    kept.append(Net(layers=12).to(device)(batch()))


@job()
def layers_called_one_by_one():
    x = torch.ones(512, WIDTH, device=device)
    for block in [Block().to(device) for _ in range(12)]:
        x = block(x)
    kept.append(x)


@job()
def one_update_by_hand():
    model = Net(layers=12).to(device)
    model(batch()).sum().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad


@job()
def inference():
    model = Net().to(device)
    for _ in range(10):
        evaluate(model, 1)


@job()
def trainer():
    with_trainer(lambda output: None)


@job()
def lightning_module():
    with_lightning(lambda output: None)


@job("forward")
def every_output():
    kept.extend(output.detach() for _, _, output in training(8))


@job("forward")
def every_output_of_three_steps():
    kept.extend(output.detach() for _, _, output in training(3))


@job("forward")
def outputs_of_any_length():
    chance = random.Random(1)
    kept.extend(output.detach() for _, _, output in training(12, rows=lambda: chance.randint(100, 900)))


@job("forward")
def a_view_of_each_output():
    kept.extend(output.detach()[-1, :1] for _, _, output in training(8))


@job("forward")
def a_hook():
    for step, model, _ in training(8):
        if step == 1:
            model.blocks[1].up.register_forward_hook(lambda _, __, output: kept.append(output.detach()))


@job("forward")
def each_evaluation_of_three_epochs():
    for step, model, _ in training(15):
        if step % 5 == 0:
            kept.append(evaluate(model))


@job("here")
def a_copy_now_and_then():
    for step, model, _ in training(16):
        if step % 4 == 0:
            for weight in model.parameters():
                kept.append(weight.detach().clone())


@job("here")
def one_tensor_ever_longer():
    everything = torch.ones(1, WORDS, device=device)
    for _, _, output in training(10):
        everything = torch.cat([everything, output.detach()])


@job("forward", "here")
def a_sum_of_losses():
    model, total = Net().to(device), 0
    for _ in range(10):
        total = total + model(batch()).square().mean()


@job("forward")
def the_outputs_of_inference():
    model = Net().to(device)
    for _ in range(10):
        kept.append(evaluate(model, 1))


@job("forward")
def an_evaluation_after_training():
    [(_, model, _)] = collections.deque(training(4), maxlen=1)
    total = 0
    for _ in range(12):
        total = total + model(batch()).square().mean()


@job("forward")
def a_validation_that_keeps_its_graphs():
    for step, model, _ in training(8):
        if step == 4:
            total = 0
            for _ in range(12):
                total = total + model(batch()).square().mean()
            del total


@job("forward")
def trainer_that_keeps_outputs():
    with_trainer(lambda output: kept.append(output.detach()))


@job("forward")
def lightning_that_keeps_outputs():
    with_lightning(lambda output: kept.append(output.detach()))


@contextlib.contextmanager
def snapshot(path, **settings):
    torch.cuda.memory._record_memory_history(clear_history=True, **settings)
    yield
    torch.cuda.memory._dump_snapshot(str(path))
    torch.cuda.memory._record_memory_history(None)


@contextlib.contextmanager
def trace(path, **settings):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True, **settings) as profiler:
        yield
    profiler.export_chrome_trace(str(path))


RECORDERS = {
    "cuda": {
        "snapshot": snapshot,
        "python-snapshot": lambda path: snapshot(path, stacks="python"),
        "bare-snapshot": lambda path: snapshot(path, context=None),
    },
    "cpu": {"trace": lambda path: trace(path, with_stack=True), "bare-trace": trace},
}

if __name__ == "__main__":
    folder, device = Path(sys.argv[1]), sys.argv[2]
    logging.disable(logging.WARNING)
    # What is imported on first use would fill the first trace.
    finish(training(1))
    with_trainer(lambda output: None)
    with_lightning(lambda output: None)
    for name in sys.argv[3:] or JOBS:
        for kind, recorder in RECORDERS[device].items():
            with recorder(folder / f"{name}.{kind}"):
                JOBS[name][0]()
            kept.clear()
            gc.collect()
