"""Ordinary PyTorch jobs on the CPU, which know nothing of highwater: `python jobs.py JOB STEPS`.

Each prints one line of JSON: its results as text, exact to the bit, and the seconds that each step took.
"""

import json
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch

MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).parents[2] / "LICENSE-APACHE"

# When each step ended, after the start of the first.
times: list[float] = []


def tick() -> None:
    times.append(time.perf_counter())


def language_model() -> tuple[torch.nn.Module, list[int]]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    words = " ".join(TEXT.read_text().split())
    return AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)(
        words, verbose=False
    ).input_ids


def fine_tune(steps: int) -> list[str]:
    """The Hugging Face Trainer, on batches whose length varies."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    class Clock(TrainerCallback):
        def on_step_end(self, *arguments: object, **keywords: object) -> None:
            tick()

        on_train_begin = on_step_end

    def collate(rows: list[list[int]]) -> dict[str, torch.Tensor]:
        length = min(map(len, rows))
        tokens = torch.tensor([row[:length] for row in rows])
        return {"input_ids": tokens, "labels": tokens}

    model, tokens = language_model()
    rows = [tokens[start : start + 64 + start % 65] for start in range(0, len(tokens) - 128, 24)]
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=2,
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = Trainer(model, settings, data_collator=collate, train_dataset=rows, callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [f"{row['loss'].hex()} {row['grad_norm'].hex()}" for row in trainer.state.log_history if "loss" in row]


def generate(steps: int) -> list[str]:
    """Each step continues four prompts by 16 tokens."""
    (model, tokens), results = language_model(), []
    tick()
    for step in range(steps):
        prompts = torch.tensor(tokens[step * 50 :][: 4 * (96 + step % 4 * 32)]).view(4, -1)
        output = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=16,
            do_sample=True,
            pad_token_id=0,
            return_dict_in_generate=True,
            output_logits=True,
        )
        results.append(f"{output.sequences[:, -16:].tolist()} {output.logits[-1].sum().item().hex()}")
        tick()
    return results


def resnet(steps: int) -> list[str]:
    """ResNet-18 on generated pictures, in two epochs, each of which forks two workers."""
    from torchvision import datasets, models, transforms

    batch, losses = 16, []
    prepare = transforms.Compose([transforms.RandomResizedCrop(160), transforms.ToTensor()])
    pictures = datasets.FakeData(batch * steps // 2, (3, 192, 192), 100, prepare)
    loader = torch.utils.data.DataLoader(pictures, batch, shuffle=True, num_workers=2, multiprocessing_context="fork")
    model = models.resnet18(num_classes=100)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    tick()
    for _ in range(2):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item().hex())
            tick()
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    results = {"fine-tune": fine_tune, "generate": generate, "resnet": resnet}[sys.argv[1]](int(sys.argv[2]))
    print(json.dumps({"results": results, "step_seconds": [end - start for start, end in pairwise(times)]}))
