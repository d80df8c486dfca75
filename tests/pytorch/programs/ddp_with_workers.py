from pathlib import Path

import common
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(common.network())
optimizer, first, saved = torch.optim.Adam(model.parameters()), 0, Path("state.pt")
if saved.exists():
    first, weights, moments = torch.load(saved)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
sampler = torch.utils.data.DistributedSampler(common.examples())
loader = torch.utils.data.DataLoader(sampler.dataset, common.BATCH, sampler=sampler, num_workers=2)
for epoch in range(first, common.EPOCHS):
    sampler.set_epoch(epoch)
    for step, (inputs, targets) in enumerate(loader, epoch * len(loader)):
        common.maybe_die(step)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        torch.save((epoch + 1, model.state_dict(), optimizer.state_dict()), saved)
common.report(first, model.parameters())
dist.destroy_process_group()
