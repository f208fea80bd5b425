"""The null rules that one backward pass uses, arranged for vectorized evaluation."""

from functools import cache
from typing import NamedTuple

import numpy as np

from pnode._methods.interpolant import Interpolant
from pnode._methods.null_rules import MAX_RULE_COUNT, NullRule, get_adjoint_rule
from pnode._methods.tableau import ButcherTableau

# A larger exponent would hide an unresolved component whose size is a tenth of the stage terms.
MAX_EXPONENT = 2.0


class RuleSet(NamedTuple):
    """The null rules of a method.

    Attributes:
        rules: The rule for steps without interpolated values, and the rule for steps with them.
        weight_lists: The weights of each rule, as lists.
        weights: The same weights in one array, padded with zeros to `MAX_RULE_COUNT` rows. An extra
            last column of zeros applies to terms that belong to no stage.
        exponents: For each rule, the exponent of the discount factor that raises its order to the
            order of the local error.
        jump_weights: The padded weights of a rule that detects a jump between any two nodes, or
            None if `rules` already do.
    """

    rules: tuple[NullRule, NullRule]
    weight_lists: list[list[list[float]]]
    weights: np.ndarray
    exponents: np.ndarray
    jump_weights: np.ndarray | None


@cache
def get_rule_set(
    tableau: ButcherTableau, interpolant: Interpolant | None, *, ignores_stiff_decay: bool
) -> RuleSet:
    """Return the rules for a backward pass. The arguments are those of `get_adjoint_rule`."""
    rules = (
        get_adjoint_rule(tableau, None, ignores_stiff_decay=ignores_stiff_decay),
        get_adjoint_rule(tableau, interpolant, ignores_stiff_decay=ignores_stiff_decay),
    )
    exponents = [(tableau.order + 1 - rule.order) / max(rule.order - 1, 1) for rule in rules]
    jump_weights = None
    if ignores_stiff_decay or interpolant is not None:
        jump_weights = _pad_weights(get_adjoint_rule(tableau, None))
    return RuleSet(
        rules=rules,
        weight_lists=[rule.weights.tolist() for rule in rules],
        weights=np.array([_pad_weights(rule) for rule in rules]),
        exponents=np.minimum(exponents, MAX_EXPONENT),
        jump_weights=jump_weights,
    )


def _pad_weights(rule: NullRule) -> np.ndarray:
    return np.pad(rule.weights, ((0, MAX_RULE_COUNT - len(rule.weights)), (0, 1)))
