"""ddp.py with closeranks.torch in place of its own checkpoints: `ddp_protected.py cpu|cuda FOLDER`."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import closeranks.torch as crt

device, folder = sys.argv[1], Path(sys.argv[2])
crt.init_process_group()
layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
model = crt.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
optimizer = torch.optim.Adam(model.parameters())

with (folder / f"rank-{dist.get_rank()}").open("a", buffering=1) as times:
    for _ in crt.Training(model=model, optimizer=optimizer).range(10**9):
        optimizer.zero_grad()
        guesses = model(torch.randn(32, 64, device=device))
        loss = torch.nn.functional.cross_entropy(guesses, torch.randint(10, (32,), device=device))
        loss.backward()
        optimizer.step()
        loss.item()  # waits for the device
        print(os.getpid(), time.time(), file=times)
        time.sleep(0.01)
        dist.all_reduce(enough := torch.tensor(float((folder / "enough").exists()), device=device))
        if enough.item():
            break
