from pathlib import Path

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
model = fully_shard(common.network(), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer, state = torch.optim.SGD(model.parameters(), 0.01), {"model": model.state_dict(), "epoch": 0}
if Path("state").exists():
    checkpoints.load(state, checkpoint_id="state")
first, sampler = state["epoch"], torch.utils.data.DistributedSampler(common.examples())
loader = torch.utils.data.DataLoader(sampler.dataset, common.BATCH, sampler=sampler)
for epoch in range(first, common.EPOCHS):
    sampler.set_epoch(epoch)
    for step, (inputs, targets) in enumerate(loader, epoch * len(loader)):
        common.maybe_die(step)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    checkpoints.save({"model": model.state_dict(), "epoch": epoch + 1}, checkpoint_id="state")
common.report(first, [it.full_tensor() for it in model.parameters()])
dist.destroy_process_group()
