"""The benchmark's training steps in diffrax, under `jit`."""

import os
from functools import partial
from pathlib import Path

# An error becomes NaN, because JAX does not cache a program that has a callback to raise it.
os.environ.setdefault("EQX_ON_ERROR", "nan")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path.home() / ".cache" / "pnode-jax"))

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
from torch import nn

jax.config.update("jax_enable_x64", val=True)

ADAPTIVE_CHECKPOINT_COUNT = 64
ADAPTIVE_MAX_STEPS = 4096
# Large states take few steps, and initializing unused checkpoints would dominate their time.
LARGE_STATE_SIZE = 2**19
LARGE_STATE_CHECKPOINT_COUNT = 8


class ThreeEighthsRule(diffrax.AbstractERK):
    """Kutta's 3/8 rule, which is the method that torchdiffeq calls rk4."""

    tableau = diffrax.ButcherTableau(
        a_lower=(np.array([1 / 3]), np.array([-1 / 3, 1]), np.array([1.0, -1, 1])),
        b_sol=np.array([1, 3, 3, 1]) / 8,
        b_error=np.zeros(4),
        c=np.array([1 / 3, 2 / 3, 1]),
    )
    interpolation_cls = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

    def order(self, terms):
        return 4


SOLVER_CLASSES = {
    "euler": diffrax.Euler,
    "rk4": ThreeEighthsRule,
    "dopri5": diffrax.Dopri5,
}
ACTIVATIONS = {
    nn.Tanh: jnp.tanh,
    nn.ReLU: jax.nn.relu,
    nn.GELU: partial(jax.nn.gelu, approximate=False),
}


def apply_convolution(x, weight, bias):
    """Apply a padded 3 by 3 convolution as a matrix product.

    Inside a loop, XLA's convolution operator is 20 times as slow.
    """
    height, width = x.shape[1:3]
    padded = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifted = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
    kernel = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))
    return jnp.concatenate(shifted, -1) @ kernel + bias


def apply_layer(layer, x, weight=None, bias=None):
    """Apply the JAX equivalent of a torch `layer`. Images are channels-last, for XLA's speed."""
    if isinstance(layer, nn.Linear):
        return x @ weight.T + bias
    if isinstance(layer, nn.Conv2d):
        return apply_convolution(x, weight, bias)
    if isinstance(layer, nn.GroupNorm):
        groups = x.reshape(len(x), -1, layer.num_groups, x.shape[-1] // layer.num_groups)
        normalized = jax.nn.standardize(groups, (1, 3), epsilon=layer.eps)
        return normalized.reshape(x.shape) * weight + bias
    return ACTIVATIONS[type(layer)](x)


def run_training_step(compute_gradients, *arguments):
    """Return the outputs and gradients as NumPy arrays, which waits for JAX's computation."""
    gradients, ys = compute_gradients(*arguments)
    return [np.asarray(ys)], [np.asarray(gradient) for gradient in jax.tree.leaves(gradients)]


def make_explicit_runs(net, y0, t, candidate_settings):
    """Return the result of `make_function_runs` for a sequence of torch layers."""
    parameters = [
        [jnp.asarray(parameter.detach().numpy()) for parameter in layer.parameters()]
        for layer in net
    ]

    def compute_rhs(t, y, parameters):
        for layer, layer_parameters in zip(net, parameters, strict=True):
            y = apply_layer(layer, y, *layer_parameters)
        return y

    return make_function_runs(compute_rhs, parameters, y0, t, candidate_settings)


def make_function_runs(compute_rhs, parameters, y0, t, candidate_settings):
    """Return a run for each of `candidate_settings`, which are keyword arguments of `odeint`.

    The settings may differ only in their tolerance. diffrax gets a checkpoint for every step, which
    is its fastest configuration. `compute_rhs(t, y, parameters)` receives `y` with its second
    dimension moved to the end.
    """
    y0 = jnp.moveaxis(y0.numpy(), 1, -1)
    t = jnp.asarray(t.numpy())
    solver_class = SOLVER_CLASSES[candidate_settings[0]["method"]]
    step_size = candidate_settings[0].get("options", {}).get("step_size")
    if step_size is None:
        max_steps = ADAPTIVE_MAX_STEPS
        is_large = y0.size >= LARGE_STATE_SIZE
        checkpoint_count = LARGE_STATE_CHECKPOINT_COUNT if is_large else ADAPTIVE_CHECKPOINT_COUNT
    else:
        max_steps = round(float(t[-1]) / step_size) + 1
        checkpoint_count = max_steps

    def compute_loss(parameters, y0, tolerance):
        if step_size is None:
            controller = diffrax.PIDController(rtol=tolerance, atol=tolerance)
        else:
            controller = diffrax.ConstantStepSize()
        ys = diffrax.diffeqsolve(
            diffrax.ODETerm(compute_rhs),
            solver_class(),
            t0=t[0],
            t1=t[-1],
            dt0=step_size,
            y0=y0,
            args=parameters,
            saveat=diffrax.SaveAt(ts=t),
            stepsize_controller=controller,
            adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoint_count),
            max_steps=max_steps,
        ).ys
        return jnp.mean(ys[1:] ** 2), jnp.moveaxis(ys, -1, 2)

    compute_gradients = equinox.filter_jit(jax.grad(compute_loss, has_aux=True))
    # As arrays, the tolerances are traced arguments, so all runs share one compilation.
    tolerances = [jnp.asarray(settings.get("rtol", 0), t.dtype) for settings in candidate_settings]
    return [
        partial(run_training_step, compute_gradients, parameters, y0, tolerance)
        for tolerance in tolerances
    ]


def make_stiff_runs(problem, tolerances):
    """Return a run of a `StiffProblem` without a nonstiff term for each rtol in `tolerances`.

    Each sample is solved separately under `vmap`, so that its Jacobian is a small dense block.
    """
    terms = diffrax.ODETerm(
        lambda t, y, parameters: problem.stiff_term(jnp)(y[None], parameters)[0]
    )

    def solve_sample(y0, parameters, rtol):
        return diffrax.diffeqsolve(
            terms,
            diffrax.Kvaerno5(),
            t0=problem.t[0],
            t1=problem.t[-1],
            dt0=None,
            y0=y0,
            args=parameters,
            saveat=diffrax.SaveAt(ts=problem.t),
            stepsize_controller=diffrax.PIDController(rtol=rtol, atol=rtol * problem.atol_factor),
        ).ys

    def compute_loss(parameters, rtol):
        solve_batch = jax.vmap(solve_sample, in_axes=(0, None, None), out_axes=1)
        ys = solve_batch(problem.y0, parameters, rtol) / problem.output_scale
        return jnp.mean(ys**2), ys

    compute_gradients = jax.jit(jax.grad(compute_loss, has_aux=True))
    return [
        partial(run_training_step, compute_gradients, problem.parameters, rtol)
        for rtol in tolerances
    ]
