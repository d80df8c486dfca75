"""What a checkpoint holds of each kind of thing that a training loop changes, and how it is put back.

Weights and optimizers are equal on all ranks, and are kept once. Everything else is kept for each rank.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from closeranks.torch.averaging import Averager
from closeranks.torch.parallel import DistributedDataParallel

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_KINDS = (*_GENERATORS, torch.Tensor, np.ndarray, dict, list)


def _unwrapped(name: str, thing: Any) -> Any:
    thing = getattr(thing, "_orig_mod", thing)  # of torch.compile
    if isinstance(thing, torch.nn.parallel.DistributedDataParallel):
        raise TypeError(f"{name} is wrapped by torch's DistributedDataParallel: use that of closeranks.torch")
    if not (isinstance(thing, _KINDS) or hasattr(thing, "load_state_dict")):
        raise TypeError(
            f"{name} is a {type(thing).__qualname__}, which cannot be restored in place. Pass things with state_dict "
            "and load_state_dict, random generators, tensors, arrays, lists or dicts; keep plain numbers in a dict."
        )
    return thing.module if isinstance(thing, DistributedDataParallel) else thing


class State:
    def __init__(self, things: dict[str, Any]) -> None:
        self.things = {name: _unwrapped(name, thing) for name, thing in things.items() if thing is not None}
        self.optimizers = [it for it in self.things.values() if isinstance(it, torch.optim.Optimizer)]
        self._modules = [it for it in self.things.values() if isinstance(it, torch.nn.Module)]
        self._stepped_at = dict.fromkeys(self.optimizers, Averager.passes)
        self.steps = 0  # of the optimizers, in this process
        for optimizer in self.optimizers:
            optimizer.register_step_post_hook(self._on_step)
        kept = {id(parameter) for parameter in self.parameters()}
        if not all(id(parameter) in kept for it in self.optimizers for parameter in _parameters_of(it)):
            raise ValueError("an optimizer trains parameters of no model that was passed: pass each model too")

    def _on_step(self, optimizer: Any, *arguments: object) -> None:
        self.steps, self._stepped_at[optimizer] = self.steps + 1, Averager.passes

    def parameters(self) -> list[Any]:
        bare = [it for it in self.things.values() if isinstance(it, torch.nn.Parameter)]
        return [parameter for module in self._modules for parameter in module.parameters()] + bare

    def capture(self) -> tuple[dict[str, Any], dict[str, Any]]:
        shared: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name, thing in self.things.items():
            if isinstance(thing, torch.nn.Module):
                entries = thing.state_dict(keep_vars=True)
                shared[name] = {key: it for key, it in entries.items() if isinstance(it, torch.nn.Parameter)}
                own[name] = {key: it for key, it in entries.items() if key not in shared[name]}
                own[f"{name}/unlisted"] = {key: it for key, it in thing.named_buffers() if key not in entries}
                own[f"{name}/training"] = [part.training for part in thing.modules()]
            elif isinstance(thing, torch.optim.Optimizer):
                shared[name] = thing.state_dict()
            else:
                own[name] = _read(thing)
        own["/gradients"], own["/random"] = self._gradients(), _read_random()
        return shared, own

    def _gradients(self) -> list[Any]:
        """For each parameter its gradient, or True for one that a step has used up, or None."""
        settled = [it for it in self.optimizers if self._stepped_at[it] == Averager.passes]
        spent = {id(parameter) for optimizer in settled for parameter in _parameters_of(optimizer)}
        return [True if it.grad is not None and id(it) in spent else it.grad for it in self.parameters()]

    def restore(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        for name, thing in self.things.items():
            if name not in shared and name not in own:
                raise ValueError(f"the checkpoint has no {name}: it was made by another program")
            if isinstance(thing, torch.nn.Module):
                _restore_module(thing, shared[name], own[name], own[f"{name}/unlisted"], own[f"{name}/training"])
            elif isinstance(thing, torch.optim.Optimizer):
                _restore_optimizer(thing, shared[name])
            else:
                _write(thing, own[name])
        gradients = own["/gradients"]
        for parameter, gradient in zip(self.parameters(), gradients, strict=True):
            # An optimizer skips a parameter with no gradient, but not one whose gradient has been zeroed.
            parameter.grad = torch.zeros_like(parameter) if gradient is True else _beside(parameter, gradient)
        pending = any(isinstance(gradient, torch.Tensor) for gradient in gradients)
        self._stepped_at = dict.fromkeys(self.optimizers, Averager.passes - pending)
        _write_random(own["/random"])


def _parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _beside(parameter: Any, value: Any) -> Any:
    return value.to(parameter.device) if isinstance(value, torch.Tensor) and value.is_cuda else value


def _restore_module(
    module: Any, weights: dict[str, Any], rest: dict[str, Any], unlisted: dict[str, Any], training: list[bool]
) -> None:
    entries = module.state_dict(keep_vars=True)  # carries the version of each layer, which loading looks at
    for key, weight in weights.items():
        entries[key].requires_grad_(weight.requires_grad)
    entries.update(weights | rest)
    module.load_state_dict(entries)
    for key, buffer in unlisted.items():
        owner, _, name = key.rpartition(".")
        setattr(module.get_submodule(owner), name, buffer)
    for part, mode in zip(module.modules(), training, strict=True):
        part.training = mode


def _restore_optimizer(optimizer: Any, saved: dict[str, Any]) -> None:
    optimizer.load_state_dict(saved)
    # That has cast the state to each parameter's type, which would round a float32 state beside bfloat16 weights.
    for index, parameter in enumerate(_parameters_of(optimizer)):
        for key, value in saved["state"].get(index, {}).items():
            if isinstance(value, torch.Tensor) and optimizer.state[parameter][key].dtype != value.dtype:
                optimizer.state[parameter][key] = _beside(parameter, value)


def _read(thing: Any) -> Any:
    if isinstance(thing, torch.Generator | np.random.RandomState):
        return thing.get_state()
    if isinstance(thing, np.random.Generator):
        return thing.bit_generator.state
    if isinstance(thing, random.Random):
        version, words, spare = thing.getstate()
        return version, np.array(words, np.uint32), spare
    if isinstance(thing, dict | list):
        return dict(thing) if isinstance(thing, dict) else list(thing)
    return thing if isinstance(thing, torch.Tensor | np.ndarray) else thing.state_dict()


def _write(thing: Any, saved: Any) -> None:
    if isinstance(thing, torch.Generator | np.random.RandomState):
        thing.set_state(saved)
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = saved
    elif isinstance(thing, random.Random):
        thing.setstate((saved[0], tuple(saved[1].tolist()), saved[2]))
    elif isinstance(thing, dict):
        thing.clear()
        thing.update(saved)
    elif isinstance(thing, torch.Tensor):
        thing.detach().copy_(saved)
    elif isinstance(thing, list | np.ndarray):
        thing[... if isinstance(thing, np.ndarray) else slice(None)] = saved  # type: ignore[index]
    else:
        thing.load_state_dict(saved)


def _global_generators() -> list[Any]:
    """Those behind the functions of torch, numpy.random and random."""
    return [torch.default_generator, np.random.mtrand._rand, random.getstate.__self__]  # type: ignore[attr-defined]


def _read_random() -> tuple[list[Any], Any]:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return [_read(generator) for generator in _global_generators()], on_gpu


def _write_random(saved: tuple[list[Any], Any]) -> None:
    for generator, state in zip(_global_generators(), saved[0], strict=True):
        _write(generator, state)
    if saved[1] is not None:
        torch.cuda.set_rng_state(saved[1])


def seed_globals(seed: int) -> None:
    """Not a GPU's generator, which a loader's worker must not touch."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextlib.contextmanager
def borrowing(generators: list[Any]) -> Iterator[None]:
    """Afterwards these and the global generators are as they were."""
    everything = [*generators, *_global_generators()]
    saved = [_read(generator) for generator in everything]
    try:
        yield
    finally:
        for generator, state in zip(everything, saved, strict=True):
            _write(generator, state)
