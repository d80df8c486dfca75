from pathlib import Path

import common
import torch
from accelerate import Accelerator

accelerator, model = Accelerator(cpu=True), common.network()
assert accelerator.num_processes == 2
loader = torch.utils.data.DataLoader(common.examples(), common.BATCH)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
first = len(list(Path().glob("state-*")))
if first:
    accelerator.load_state(f"state-{first}")
for epoch in range(first, common.EPOCHS):
    for step, (inputs, targets) in enumerate(loader, epoch * len(loader)):
        common.maybe_die(step)
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
    accelerator.save_state(f"state-{epoch + 1}")
common.report(first, model.parameters())
accelerator.end_training()
