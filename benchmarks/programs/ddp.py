"""An ordinary DDP script that knows nothing of Closeranks: `ddp.py gloo|nccl cpu|cuda FOLDER`.

It keeps its own checkpoint. After each step a rank appends its pid and the time to a file of its own. The loop ends
once FOLDER/enough exists.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

backend, device, folder = sys.argv[1], torch.device(sys.argv[2]), Path(sys.argv[3])
if device.type == "cuda":
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
dist.init_process_group(backend)
layers = torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(device))
optimizer, step, saved = torch.optim.Adam(model.parameters()), 0, folder / "state.pt"
if saved.exists():
    step, weights, moments = torch.load(saved, map_location=device)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)

enough = torch.zeros(1, device=device)
with (folder / f"rank-{dist.get_rank()}").open("a", buffering=1) as times:
    while not enough.item():
        inputs, labels = torch.randn(32, 64, device=device), torch.randint(10, (32,), device=device)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        loss.item()  # waits for the device
        print(os.getpid(), time.time(), file=times)
        step += 1
        if step % 10 == 0 and dist.get_rank() == 0:
            torch.save((step, model.state_dict(), optimizer.state_dict()), saved.with_suffix(".new"))
            saved.with_suffix(".new").replace(saved)
        time.sleep(0.01)
        dist.all_reduce(enough.fill_((folder / "enough").exists()))
dist.destroy_process_group()
