"""Handwritten digits with data-parallel PyTorch. Needs torch and scikit-learn."""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import closeranks.torch as crt

crt.init_process_group()
torch.manual_seed(0)

pixels, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
sampler = DistributedSampler(digits)
loader = DataLoader(digits, batch_size=32, sampler=sampler)

network = nn.Sequential(
    nn.Linear(64, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(), nn.Linear(128, 10)
)
model = crt.DistributedDataParallel(network)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
training = crt.Training(model=model, optimizer=optimizer, scheduler=scheduler)

for epoch in training.range(6):
    sampler.set_epoch(epoch)
    for batch, (x, y) in training.batches(loader):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        if batch % 10 == 0 and dist.get_rank() == 0:
            print(f"epoch {epoch}, batch {batch}: loss {loss.item():.4f}")
    scheduler.step()

if dist.get_rank() == 0:
    torch.save(network.state_dict(), "digits.pt")
dist.destroy_process_group()
