"""Stands for the reader's script in the manual's commands."""

import argparse
import os

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=1)
epochs = parser.parse_args().epochs

torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
model = torch.nn.Linear(1024, 1024, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
for _ in range(4 * epochs):
    model(torch.ones(64, 1024, device="cuda")).relu().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
