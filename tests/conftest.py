"""Fixtures that all tests share.

A test that takes `solver_config`, `eager` or `traced` runs with every configuration of that kind.
To select some, parametrize the fixture with their names and `indirect=True`.
"""

import gc

import pytest
import torch
from solver_configs import COMPILED_CONFIGS, EAGER_CONFIGS, SOLVER_CONFIGS

from pnode._petsc import vectors
from pnode._petsc.runtime import get_petsc
from pnode._rhs.compile.policy import get_recompile_limiter


def pytest_addoption(parser):
    parser.addoption(
        "--torch-vectors",
        action="store_true",
        help="run small states on the torch-backed Vec too, in this process",
    )


def pytest_configure(config):
    if config.getoption("--torch-vectors"):
        vectors.MIN_TORCH_VECTOR_SIZE = 0


def pytest_collection_finish():
    gc.freeze()  # Otherwise each garbage collection would traverse torch and all test items.


@pytest.fixture(autouse=True, scope="session")
def strided_prefix():
    """Select PETSc's trajectory under a prefix, so that tests can still pass `petsc_options`."""
    options = get_petsc().Options()
    options.setValue("strided_ts_trajectory_stride", 3)
    options.getInt("strided_ts_trajectory_stride")  # Mark it as used.


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def reset_recompile_limits():
    """Keep the decision to trace f independent of the tests that ran before."""
    get_recompile_limiter.cache_clear()


@pytest.fixture(params=list(SOLVER_CONFIGS))
def solver_config(request):
    return SOLVER_CONFIGS[request.param]


@pytest.fixture(params=list(EAGER_CONFIGS))
def eager(request):
    return EAGER_CONFIGS[request.param]


@pytest.fixture(params=list(COMPILED_CONFIGS))
def traced(request):
    return COMPILED_CONFIGS[request.param]
