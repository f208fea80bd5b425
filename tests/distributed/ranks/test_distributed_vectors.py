"""A distributed solve on torch-backed Vecs matches a serial one on PETSc's own."""

import math

import pytest
import torch
from distributed_models import (
    FIXED_STEPS,
    ON_FOUR_RANKS,
    ON_ONE_RANK,
    ON_THREE_RANKS,
    assert_matches_serial,
    make_ode,
    solve_and_differentiate,
)

import pnode
from pnode._petsc import vectors


@ON_ONE_RANK
@ON_THREE_RANKS
@ON_FOUR_RANKS
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({**FIXED_STEPS, "checkpoints": pnode.Checkpoints(ram=1)}, id="fixed"),
        pytest.param({"rtol": 1e-2, "first_step": 0.1, "max_step": 0.1}, id="adaptive"),
    ],
)
def test_torch_vectors_match_serial_petsc_vectors(settings, dtype, monkeypatch):
    torch.set_default_dtype(dtype)

    def compute_results(comm):
        monkeypatch.setattr(vectors, "MIN_TORCH_VECTOR_SIZE", math.inf if comm is None else 0)
        return solve_and_differentiate(comm, make_ode, **settings)

    assert_matches_serial(compute_results, 1e-10 if dtype is torch.float64 else 1e-5)
