"""Rooted trees, which index the order conditions of Runge-Kutta methods.

A method has order p if `b @ elementary_weights == 1 / density` for each tree of at most p nodes.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from pnode._methods.tableau import ButcherTableau, StageKind

type Tree = tuple[Tree, ...]  # The sorted tuple of the root's subtrees.


@cache
def get_trees(node_count: int) -> list[Tree]:
    """Return all rooted trees with `node_count` nodes, in a fixed order."""
    if node_count == 1:
        return [()]
    # Each tree is a smaller tree with one more subtree attached to its root.
    trees = {
        tuple(sorted((*base, subtree)))
        for subtree_node_count in range(1, node_count)
        for base in get_trees(node_count - subtree_node_count)
        for subtree in get_trees(subtree_node_count)
    }
    return sorted(trees)


def _count_nodes(tree: Tree) -> int:
    return 1 + sum(map(_count_nodes, tree))


def compute_density(tree: Tree) -> int:
    """Return the product of the node counts of `tree` and all of its subtrees."""
    return _count_nodes(tree) * math.prod(map(compute_density, tree))


def get_term_masks(tableau: ButcherTableau, stage_count: int) -> list[np.ndarray]:
    """Return, for each term of the equation, a mask over the first `stage_count` stages."""
    kinds = np.array(tableau.stage_kinds or [StageKind.SLOPE] * len(tableau.b))[:stage_count]
    is_explicit_term = kinds == StageKind.EXPLICIT_TERM
    return [mask.astype(float) for mask in (~is_explicit_term, is_explicit_term) if mask.any()]


def compute_elementary_weights(
    tree: Tree, a: np.ndarray, term_masks: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Compute the elementary weight of `tree` at each stage.

    Args:
        tree: A rooted tree.
        a: The Runge-Kutta matrix.
        term_masks: For each term of the equation, 1 at the stages that evaluate it and 0 elsewhere.

    Returns:
        One array for each assignment of terms to the nodes of `tree`.
    """
    subtree_factors = [
        [a @ weights for weights in compute_elementary_weights(subtree, a, term_masks)]
        for subtree in tree
    ]
    return [np.prod(factors, axis=0) for factors in itertools.product(term_masks, *subtree_factors)]
