"""The mean time of a training step: `steptime.py closeranks|gloo|nccl DEVICE SECONDS MIB,BATCH,OPTIMIZER`.

The mean and not the median, since the steps in which closeranks.torch copies the state must count.
"""

import sys
import time

import torch
import torch.distributed as dist

library, device, seconds, case = sys.argv[1], sys.argv[2], float(sys.argv[3]), sys.argv[4]
mib, batch, kind = case.split(",")
if library == "closeranks":
    import closeranks.torch as crt

    crt.init_process_group()
    wrap = crt.DistributedDataParallel
else:
    dist.init_process_group(library)
    wrap = torch.nn.parallel.DistributedDataParallel

torch.manual_seed(0)
width, layers = (256, 4 * int(mib)) if int(mib) < 16 else (1024, int(mib) // 4)
blocks = [(torch.nn.Linear(width, width), torch.nn.LayerNorm(width), torch.nn.ReLU()) for _ in range(layers)]
model = wrap(torch.nn.Sequential(*(layer for block in blocks for layer in block)).to(device))
optimizer = getattr(torch.optim, kind)(model.parameters(), lr=1e-5)
x, y = torch.randn(2, int(batch), width, device=device)
steps = crt.Training(model=model, optimizer=optimizer).range if library == "closeranks" else range


def timed(count):
    began = time.perf_counter()
    for step in steps(count):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        if step == count - 1:  # before the loop's end, where the final state is copied once
            loss.item()  # waits for a GPU
            took = torch.tensor((time.perf_counter() - began) / count, device=device)
    dist.broadcast(took, 0)
    return took.item()


timed(24)  # until the memory of the record and of the copies has been touched
step_s = timed(max(16, int(seconds / timed(4))))
if dist.get_rank() == 0:
    print("step", step_s)
dist.destroy_process_group()
