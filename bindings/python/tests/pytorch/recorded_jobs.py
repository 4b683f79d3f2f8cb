"""Jobs that know nothing of highwater: `python recorded_jobs.py DEVICE JOB...`.

Each prints a line of JSON, with its results exact to the bit, PyTorch's own peak, and the sizes of its model.
"""

import json
import logging
import os
import sys
import tempfile

import torch
from torch import nn


def mlp():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 256))


def sizes(model, optimizer):
    def total(tensors):
        storages = [getattr(it, "_local_tensor", it).untyped_storage() for it in tensors]
        return sum(
            {storage.data_ptr(): storage.nbytes() for storage in storages if storage.device.type == device}.values()
        )

    return {
        "weights": total([*model.parameters(), *model.buffers()]),
        "gradients": total(it for it in model.parameters() if it.requires_grad),
        "optimizer state": total(it for state in optimizer.state.values() for it in state.values()),
    }


def train(model):
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(5):
        loss = model(torch.randn(16, 256, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
    return losses, sizes(model, optimizer)


def plain():
    return train(mlp().to(device))


def compiled():
    # The double runs no kernel of Triton's.
    return train(torch.compile(mlp().to(device), backend="inductor" if device == "cpu" else "aot_eager"))


def ddp():
    return train(nn.parallel.DistributedDataParallel(mlp().to(device)))


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = mlp().to(device), init_device_mesh(device, (2,))
    for part in [*model[::2], model]:
        fully_shard(part, mesh=mesh)
    return train(model)


def lora():
    import peft
    import transformers

    shape = transformers.LlamaConfig(
        vocab_size=500, hidden_size=128, intermediate_size=512, num_hidden_layers=3, num_attention_heads=4
    )
    shape._attn_implementation = "eager"
    model = peft.get_peft_model(
        transformers.LlamaForCausalLM(shape), peft.LoraConfig(r=64, target_modules="all-linear")
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(500, (20, 128))]
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder, max_steps=5, per_device_train_batch_size=4, logging_steps=1, use_cpu=device == "cpu", **quiet
        )
        trainer = transformers.Trainer(model, settings, train_dataset=rows)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [row["loss"].hex() for row in trainer.state.log_history if "loss" in row], sizes(model, trainer.optimizer)


def lightning():
    import lightning

    losses, found = [], {}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, _):
            loss = self.net(batch).square().mean()
            losses.append(loss.item().hex())
            return loss

        def on_train_end(self):
            found.update(sizes(self, self.trainer.optimizers[0]))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    data = torch.utils.data.DataLoader(torch.randn(80, 256), batch_size=16)
    lightning.Trainer(accelerator=device, devices=1, max_epochs=1, **quiet).fit(Module(), data)
    return losses, found


def profiled(job):
    """PyTorch counts the CPU's tensors only under its profiler."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        outcome = job()
    with tempfile.NamedTemporaryFile(suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        with open(file.name) as trace:
            events = json.load(trace)["traceEvents"]
    return outcome, max(event["args"]["Total Allocated"] for event in events if event.get("name") == "[memory]")


if __name__ == "__main__":
    device = sys.argv[1]
    logging.disable(logging.WARNING)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    for name in sys.argv[2:]:
        torch.manual_seed(0)
        job = globals()[name]
        (results, kinds), peak = profiled(job) if device == "cpu" else (job(), torch.cuda.max_memory_allocated())
        line = {"job": name, "rank": os.environ.get("RANK"), "results": results, "kinds": kinds, "peak": peak}
        print(json.dumps(line) + "\n", end="", flush=True)
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
