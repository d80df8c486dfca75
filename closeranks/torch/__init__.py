"""Data-parallel PyTorch in which a dead rank is replaced alone. docs/pytorch.md is the manual."""

from closeranks.torch.group import init_process_group
from closeranks.torch.parallel import DistributedDataParallel
from closeranks.torch.training import Training

__all__ = ["DistributedDataParallel", "Training", "init_process_group"]
