"""Shared by the programs here, which know nothing of Closeranks. Their argument is the step that kills rank 1 once."""

import hashlib
import os
import signal
import sys

import torch

EPOCHS, BATCH = 3, 8


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))


def examples():
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))


def maybe_die(step):
    if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], str(step)) == ("1", "0", sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)


def report(first_epoch, tensors):
    digest = hashlib.sha256(b"".join(it.detach().numpy().tobytes() for it in tensors)).hexdigest()
    if os.environ["RANK"] == "0":
        print("result", first_epoch, digest)
