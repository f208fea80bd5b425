"""Protecting the global error estimate against cancellation between the steps.

A perturbed pass adds one signed term for each step. At a sharp transition, terms that exceed the
gradient itself cancel almost completely. The true local errors are of a higher order and cancel
differently, so the remainder of one sum says little about that of the other. Random signs
prevent the cancellation, and measure the root sum of the squares of the terms.
"""

from collections.abc import Callable

import numpy as np

_MAX_RANDOM_PASSES = 2
# An estimate is this far below the bound by chance in only a few percent of the cancelling sums.
_CONCLUSIVE_FRACTION = 1 / 30
# Most of the true errors do cancel, so the result of random signs counts for less.
_RANDOM_SIGN_WEIGHT = 1 / 4


def estimate_despite_cancellation(
    run_perturbed_pass: Callable[[np.ndarray], np.ndarray | float], step_count: int, bound: float
) -> np.ndarray:
    """Return the largest estimate of up to three passes, which stop once one is conclusive.

    Args:
        run_perturbed_pass: Takes the sign of each step's perturbation, and returns the estimate of
            the relative error, or an array with one for each sample. It is the same on all ranks.
        step_count: The number of steps.
        bound: The largest acceptable error.
    """
    generator = np.random.default_rng(step_count)
    errors = smallest = np.asarray(run_perturbed_pass(np.ones(step_count)))
    for _ in range(_MAX_RANDOM_PASSES if step_count > 1 else 0):
        if not ((smallest > _CONCLUSIVE_FRACTION * bound) & (errors <= bound)).any():
            break
        signs = generator.choice([-1.0, 1.0], step_count)
        estimates = _RANDOM_SIGN_WEIGHT * np.asarray(run_perturbed_pass(signs))
        errors = np.maximum(errors, estimates)
        smallest = np.minimum(smallest, estimates)
    return errors
