"""A common interface for the random number generators of PyTorch, NumPy and Python."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

type AdaptedGenerator = random.Random | np.random.RandomState | np.random.Generator
ADAPTED_GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator)


class RngAdapter:
    """Gives a Python or NumPy generator the `get_state` and `set_state` of `torch.Generator`."""

    def __init__(self, generator: AdaptedGenerator) -> None:
        self.wrapped = generator

    def get_state(self) -> Tensor:
        """Return the pickled state of the generator as a uint8 tensor."""
        generator = self.wrapped
        state: Any
        if isinstance(generator, np.random.Generator):
            state = generator.bit_generator.state
        elif isinstance(generator, random.Random):
            state = generator.getstate()
        else:
            state = generator.get_state(legacy=False)
        return torch.frombuffer(bytearray(pickle.dumps(state)), dtype=torch.uint8)

    def set_state(self, serialized_state: Tensor) -> None:
        """Restore a state that `get_state` returned."""
        generator = self.wrapped
        state = pickle.loads(serialized_state.numpy().tobytes())
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)


type StatefulGenerator = torch.Generator | RngAdapter


def get_global_generator(module_name: str) -> AdaptedGenerator:
    """Return the generator that the functions of the module `random` or `numpy.random` use."""
    function: Any = random.random if module_name == "random" else np.random.rand
    return function.__self__


def make_seeded_sampler() -> Callable[[Tensor], Tensor]:
    """Return a reproducible `torch.randn_like` that does not advance the user's generators."""
    generator = torch.Generator().manual_seed(0)

    def sample_like(template: Tensor) -> Tensor:
        return torch.randn(template.shape, generator=generator, device="cpu").to(template)

    return sample_like


def identify_generator(generator: object) -> int:
    """Return a key that is equal for all Python wrappers of one generator."""
    if type(generator) is torch.Generator:
        return generator._cdata  # type: ignore[attr-defined]
    return id(generator.wrapped if type(generator) is RngAdapter else generator)
