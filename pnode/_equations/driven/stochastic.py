"""An SDE as an ordinary equation with the slope `drift + diffusion * dW/dt`.

dW/dt is constant in each step. A Runge-Kutta method then converges to the Ito solution if its
stages do not see the noise of their own step, and to the Stratonovich solution if it has order 2.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnode._core.layout import StateLayout
from pnode._core.types import Leaves, State, StateFunction
from pnode._equations.driven.inputs import multiply_field
from pnode._equations.driven.noise import NoiseSeed, StepNoise
from pnode._equations.driven.types import SDE, JointSDE, StochasticTerms
from pnode._equations.signals.breakpoints import probe_without_side_effects
from pnode._equations.system import System
from pnode._equations.types import IMEX
from pnode._integrator.config import SolverConfig
from pnode._methods.tableau import ButcherTableau, StageKind
from pnode._rhs.captures.generators import make_seeded_sampler
from pnode._rhs.functions import StageFunction
from pnode._rhs.graph.boundary import backprop_if_differentiable

# By `sde_type`: the default method, and the default for an IMEX drift.
_DEFAULT_METHODS = {"ito": ("euler", "imex1"), "stratonovich": ("midpoint", "imex2")}
# By `sde_type`: the fraction of a step at which the integral over W evaluates the diffusion.
_EVALUATION_POINTS = {"ito": 0.0, "stratonovich": 0.5}
_COEFFICIENT_TOLERANCE = 1e-9
_COUPLING_PROBE_COUNT = 16  # Each probe detects the coupling of two entries with probability 1/4.

type _AnySDE = SDE | JointSDE


def get_drift(equation: StateFunction) -> StateFunction:
    """Return the drift of an `SDE`, and any other equation itself."""
    return equation.drift if isinstance(equation, SDE) else equation


def fill_sde_defaults(equation: object, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of a solve with an SDE's defaults for `method`, `interp` and `brownian`.

    All passes of one solve must get the result of the same call, which fixes the noise.

    Raises:
        TypeError: `brownian` is not callable, or the equation is not an SDE.
        ValueError: The default method would cross the whole interval in one step.
    """
    keywords = dict(keywords)
    brownian = keywords["brownian"]
    if not isinstance(equation, SDE | JointSDE):
        if brownian is not None:
            raise TypeError("brownian needs an equation with noise. Use pnode.SDE.")
        return keywords
    if brownian is None:
        keywords["brownian"] = NoiseSeed.draw_seed()
    elif not (callable(brownian) or isinstance(brownian, NoiseSeed)):
        raise TypeError(
            "brownian must be a function (t0, t1) that returns W(t1) - W(t0), not "
            f"{type(brownian).__name__}."
        )
    if keywords["method"] is None:
        keywords["method"] = _get_default_method(equation)
        _check_step_request(keywords)
    if keywords["interp"] is None:
        keywords["interp"] = "linear"
    return keywords


def _check_step_request(keywords: Mapping[str, Any]) -> None:
    t = keywords.get("t", (0, 1))  # An `OnlineSensitivity` solves between two times.
    shape = (len(t),) if isinstance(t, tuple | list) else getattr(t, "shape", None)
    if shape == (2,) and keywords["step_size"] is None and keywords["grid"] is None:
        raise ValueError(
            "An SDE takes fixed steps, and with only two times in t it would take a single one. "
            "Pass step_size or grid."
        )


def _get_default_method(equation: _AnySDE) -> str:
    return _DEFAULT_METHODS[equation.sde_type][isinstance(get_drift(equation), IMEX)]


def make_stochastic_system(
    equation: _AnySDE, layout: StateLayout, y0: Leaves, t0: float, config: SolverConfig
) -> System:
    """Build the `System` of an SDE.

    Raises:
        ValueError: The steps or the method do not suit the equation, or a shape is wrong.
        NotImplementedError: The drift has a mass matrix.
    """
    # The Milstein term of additive noise is zero.
    is_milstein = config.method == "milstein" and equation.noise_type != "additive"
    is_split = StageKind.EXPLICIT_TERM in config.tableau.stage_kinds
    terms = _get_terms(equation, layout, is_split=is_split)
    _check_steps(equation, config)
    if is_milstein:
        _check_milstein(equation, terms, layout, y0, t0)

    if equation.noise_type == "diagonal":
        example = layout.unflatten([leaf.detach().real for leaf in y0])
    else:
        example = _make_shared_noise_example(equation, terms, layout, y0, t0)
    if not is_milstein:
        _check_calculus(equation, config, partial(_reads_state, terms, layout, y0, t0, example))
    milstein_shift = float(equation.sde_type == "ito") if is_milstein else None
    noise = StepNoise(config.brownian, example, layout.communicator.rank, t0, milstein_shift)
    if is_milstein:
        call = partial(_compute_milstein_slope, terms)
    else:
        call = partial(_compute_slope, terms, is_diagonal=equation.noise_type == "diagonal")
    function = noise.make_function(call, terms.user_functions)
    drift = get_drift(equation)
    if not (is_split and isinstance(drift, IMEX)):
        return System(drift, function, function)
    implicit_term = StageFunction(drift.implicit)
    return System(drift, implicit_term, implicit_term, function)


def _get_terms(equation: _AnySDE, layout: StateLayout, *, is_split: bool) -> StochasticTerms:
    """Return the terms of the stages that have noise."""
    if isinstance(equation, JointSDE):
        return equation.terms
    drift = equation.drift
    diffusion = equation.diffusion
    drift_terms: tuple[StateFunction, ...] = (drift,)
    if isinstance(drift, IMEX):
        if drift.mass is not None:
            raise NotImplementedError(
                "The drift of an SDE cannot have a mass. Apply its inverse in each of the terms."
            )
        drift_terms = (drift.explicit,) if is_split else (drift.implicit, drift.explicit)

    def evaluate_terms(t: Tensor, y: State) -> tuple[State, State]:
        leaves = layout.flatten(y, "y", "y")
        total = None
        for term in drift_terms:
            # Each term receives a copy, because it may modify its argument in place.
            value = term(t, layout.unflatten([leaf.clone() for leaf in leaves]))
            values = layout.validate_rhs_output(value, "drift")
            total = values if total is None else list(map(torch.add, total, values, strict=True))
        assert total is not None
        return layout.unflatten(total), diffusion(t, y)

    return StochasticTerms((*drift_terms, diffusion), evaluate_terms)


def _compute_slope(
    terms: StochasticTerms,
    layout: StateLayout,
    t: Tensor,
    y: Leaves,
    noise: Leaves,
    *,
    is_diagonal: bool,
) -> Leaves:
    rates = [leaf.detach() for leaf in noise]
    if terms.evaluate_product is not None:
        rate = layout.unflatten(rates) if is_diagonal else rates[0]
        drift, product = terms.evaluate_product(t, layout.unflatten(y), rate)
        products = layout.validate_rhs_output(product, "the product with the diffusion")
    else:
        assert terms.evaluate_terms is not None
        drift, diffusion = terms.evaluate_terms(t, layout.unflatten(y))
        if is_diagonal:
            factors = layout.validate_rhs_output(diffusion, "diffusion")
            products = list(map(torch.mul, factors, rates, strict=True))
        else:
            products = multiply_field(layout, diffusion, rates, "diffusion", "the noise")
    slopes = map(torch.add, layout.validate_rhs_output(drift, "drift"), products, strict=True)
    return layout.validate_rhs_output(layout.unflatten(list(slopes)), "diffusion")


def _evaluate_with_graph(
    terms: StochasticTerms, layout: StateLayout, t: Tensor, y: Leaves
) -> tuple[Leaves, Leaves]:
    """Return the drift and a diagonal diffusion, differentiable in `y` in any grad mode."""
    assert terms.evaluate_terms is not None
    with torch.enable_grad():
        copies = [leaf.requires_grad_().clone() for leaf in y]
        drift, diffusion = terms.evaluate_terms(t, layout.unflatten(copies))
        return (
            layout.validate_rhs_output(drift, "drift"),
            layout.validate_rhs_output(diffusion, "diffusion"),
        )


def _compute_milstein_slope(
    terms: StochasticTerms, layout: StateLayout, t: Tensor, y: Leaves, noise: Leaves
) -> Leaves:
    """Add `g * dg/dy` times the iterated integral to the slope. dg/dy is diagonal."""
    rates = [leaf.detach() for leaf in noise[: len(y)]]
    integrals = [leaf.detach() for leaf in noise[len(y) :]]
    drift, diffusion = _evaluate_with_graph(terms, layout, t, y)
    cotangents = list(map(torch.mul, diffusion, integrals, strict=True))
    corrections = backprop_if_differentiable(
        diffusion, cotangents, y, create_graph=torch.is_grad_enabled()
    )
    slopes = map(torch.addcmul, drift, diffusion, rates, strict=True)
    return [
        slope if correction is None else slope + correction
        for slope, correction in zip(slopes, corrections, strict=True)
    ]


def _make_shared_noise_example(
    equation: _AnySDE, terms: StochasticTerms, layout: StateLayout, y0: Leaves, t0: float
) -> Tensor:
    """Return a tensor like the increments that all entries of one sample share."""
    channel_count = terms.channel_count
    if terms.evaluate_terms is not None:
        with probe_without_side_effects(terms.user_functions, layout):
            state = layout.unflatten([leaf.detach().clone() for leaf in y0])
            _, diffusion = terms.evaluate_terms(layout.make_time_tensor(t0), state)
        shape = layout.flatten(diffusion, "diffusion", "y")[0].shape
        if not shape or shape[:-1] != y0[0].shape:
            raise ValueError(
                f"diffusion returned shape {tuple(shape)} for a state of shape "
                f"{tuple(y0[0].shape)}. With noise_type={equation.noise_type!r}, add a last "
                'dimension for the channels of the noise, or use noise_type="diagonal".'
            )
        channel_count = shape[-1]
    assert channel_count is not None
    if equation.noise_type == "scalar" and channel_count != 1:
        raise ValueError(
            f"Scalar noise has one channel, but the diffusion has {channel_count}. Use "
            'noise_type="general".'
        )
    shape = torch.Size([*y0[0].shape[:-1], channel_count])
    return torch.empty(shape, dtype=layout.time_dtype, device=y0[0].device)


def _check_steps(equation: _AnySDE, config: SolverConfig) -> None:
    """Raise ValueError for a setting that assumes a smooth solution."""
    if config.adaptive:
        raise ValueError(
            f"An SDE needs fixed steps, but {config.method} would take adaptive ones, whose "
            "rejections depend on the noise and bias the solution. Pass step_size or grid, and "
            "no -ts_adapt_type."
        )
    if config.tableau.fsal and not config.tableau.is_implicit:
        raise ValueError(
            f"{config.method} reuses the last slope of each step in the next, which has other "
            f"noise. For this SDE use method={_get_default_method(equation)!r}."
        )
    if config.interp != "linear":
        raise ValueError(
            f'The solution of an SDE has no derivative, so interp must be "linear", not '
            f"{config.interp!r}. For outputs without interpolation, pass their times as stops."
        )


def _get_evaluation_point(tableau: ButcherTableau) -> float:
    """Return the weight that a method gives to `g * dg/dy * dW^2` in one step."""
    if not tableau.is_implicit:
        return float(tableau.b @ tableau.a.sum(axis=1))
    has_noise = np.array(tableau.stage_kinds) == StageKind.EXPLICIT_TERM
    if not has_noise.any():
        has_noise[:] = True
    return float((tableau.b * has_noise) @ tableau.implicit_matrix @ has_noise)


def _check_calculus(
    equation: _AnySDE, config: SolverConfig, reads_state: Callable[[], bool]
) -> None:
    """Raise ValueError unless the method converges to the solution in the equation's calculus."""
    point = _get_evaluation_point(config.tableau)
    limits = [
        sde_type
        for sde_type, other_point in _EVALUATION_POINTS.items()
        if abs(point - other_point) < _COEFFICIENT_TOLERANCE
    ]
    is_additive = equation.noise_type == "additive"
    if equation.sde_type in limits or (is_additive and not reads_state()):
        return
    limit = f"the solution for sde_type={limits[0]!r}" if limits else "another equation"
    if is_additive:
        alternative = 'because the diffusion reads y although noise_type is "additive"'
    else:
        alternative = 'or noise_type="additive" if the diffusion does not read y'
    raise ValueError(
        f"With noise that depends on y, {config.method} converges to {limit}, but this SDE has "
        f"sde_type={equation.sde_type!r}. Use method={_get_default_method(equation)!r}, "
        f"{alternative}."
    )


def _perturb_state(y0: Leaves) -> Leaves:
    """Return a state near `y0` that has no zeros or symmetries."""
    sample_like = make_seeded_sampler()
    return [
        leaf.detach() + 1e-3 * (1 + leaf.detach().abs()) * sample_like(leaf).abs() for leaf in y0
    ]


def _reads_state(
    terms: StochasticTerms, layout: StateLayout, y0: Leaves, t0: float, noise_example: Tensor
) -> bool:
    """Return whether the diffusion differs between `y0` and a state near it."""
    results = []
    for y in ([leaf.detach().clone() for leaf in y0], _perturb_state(y0)):
        arguments = layout.make_time_tensor(t0), layout.unflatten(y)
        with probe_without_side_effects(terms.user_functions, layout):
            if terms.evaluate_terms is not None:
                _, diffusion = terms.evaluate_terms(*arguments)
            else:
                assert terms.evaluate_product is not None
                _, diffusion = terms.evaluate_product(*arguments, torch.ones_like(noise_example))
            results.append(
                [x.detach().clone() for x in layout.flatten(diffusion, "diffusion", "y")]
            )
    return layout.communicator.any(not all(map(torch.equal, *results, strict=True)))


def _check_milstein(
    equation: _AnySDE, terms: StochasticTerms, layout: StateLayout, y0: Leaves, t0: float
) -> None:
    """Raise ValueError unless Milstein's method for diagonal noise converges for this equation."""
    remedy = f"Use method={_get_default_method(equation)!r}."
    if equation.noise_type != "diagonal" or any(leaf.is_complex() for leaf in y0):
        raise ValueError(
            "milstein needs diagonal or additive noise and a real state, and this SDE has "
            f"noise_type={equation.noise_type!r} and dtype {y0[0].dtype}. {remedy}"
        )
    if terms.evaluate_terms is None:
        raise ValueError(f"milstein needs the diffusion, and not only its product. {remedy}")
    # In an Ito equation the term has mean zero, so a wrong one only lowers the order.
    if equation.sde_type == "stratonovich" and layout.communicator.any(
        _has_coupled_diffusion(terms, layout, y0, t0)
    ):
        raise ValueError(
            "An entry of the diffusion depends on other entries of y, so milstein would not "
            f"converge to the Stratonovich solution. {remedy}"
        )


def _has_coupled_diffusion(
    terms: StochasticTerms, layout: StateLayout, y0: Leaves, t0: float
) -> bool:
    """Return whether a VJP of the diffusion near `y0` is nonzero where its cotangent is zero."""
    sample_like = make_seeded_sampler()
    y = _perturb_state(y0)
    with probe_without_side_effects(terms.user_functions, layout):
        _, diffusion = _evaluate_with_graph(terms, layout, layout.make_time_tensor(t0), y)
        for _ in range(_COUPLING_PROBE_COUNT):
            cotangents = [sample_like(leaf).relu() for leaf in y]
            grads = backprop_if_differentiable(diffusion, cotangents, y, create_graph=False)
            for grad, cotangent in zip(grads, cotangents, strict=True):
                if layout.communicator.any(grad is not None and grad[cotangent == 0].nansum()):
                    return True
    return False
