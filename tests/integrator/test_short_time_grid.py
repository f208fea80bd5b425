"""The time grid of a short solve equals the general one."""

import random

import numpy as np
import pytest
import torch

from pnode._api.solve import fill_default_keywords
from pnode._integrator.config import make_config
from pnode._integrator.short_time_grid import ShortTimeGrid, make_time_grid
from pnode._integrator.time_grid import TimeGrid


def sample_times(generator):
    count = generator.randint(2, 6)
    start = generator.choice([0, 0.0, 0.1, -3, 1000.3, generator.uniform(-1, 1)])
    sign = generator.choice([1, -1])
    spacing = generator.choice(["uniform", "random", "logarithmic"])
    if spacing == "logarithmic":
        times = [10.0 ** (3 * index - 15) for index in range(count)][::sign]
    elif spacing == "uniform":
        times = [start + sign * 0.3 * index for index in range(count)]
    else:
        times = [start + sign * (index + generator.random() / 2) for index in range(count)]
    tensor = torch.tensor(times, dtype=generator.choice([torch.float32, torch.float64]))
    return generator.choice([times, tuple(times), tensor, list(tensor)])


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "dopri5"},
        {"method": "dopri5", "interp": "linear"},
        {"method": "rk4"},
        {"method": "rk4", "step_size": 0.1},
        {"method": "rk4", "step_size": 0.3},
        {"method": "euler", "step_size": 2},
    ],
    ids=str,
)
def test_short_grid_equals_general_grid(settings):
    keywords = fill_default_keywords(settings)
    del keywords["cost"], keywords["event"], keywords["dense_output"]
    config = make_config(keywords, default_method="rk4", is_split=False, eps=1e-7)
    generator = random.Random(0)
    for _ in range(60):
        t = sample_times(generator)
        dtype = generator.choice([torch.bfloat16, torch.float32, torch.float64])
        actual = make_time_grid(t, config, None, dtype, None)
        assert type(actual) is ShortTimeGrid
        np.testing.assert_equal(vars(actual), vars(TimeGrid(t, config, None, dtype)))


def test_adaptive_short_grid_has_offset_tensors_of_general_grid():
    keywords = fill_default_keywords({})
    del keywords["cost"], keywords["event"], keywords["dense_output"]
    config = make_config(keywords, default_method="dopri5", is_split=False, eps=1e-7)
    generator = random.Random(0)
    for _ in range(20):
        times = torch.tensor(list(map(float, sample_times(generator))), requires_grad=True)
        t = generator.choice([times, [times[0], *times[1:].tolist()]])
        actual = make_time_grid(t, config, None, torch.float32, None)
        assert type(actual) is ShortTimeGrid
        attributes = vars(actual), vars(TimeGrid(t, config, None, torch.float32))
        offsets = [torch.cat(x.pop("offset_tensors")) for x in attributes]
        grads = [torch.autograd.grad(x.square().sum(), times)[0] for x in offsets]
        assert torch.equal(*offsets) and torch.equal(*grads)
        np.testing.assert_equal(*attributes)
