"""Checks for jumps whose contribution to the gradient a solve would omit or misattribute."""

import heapq
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from pnode._core.layout import StateLayout
from pnode._core.mpi.collectives import disable_collectives
from pnode._rhs.captures.generators import make_seeded_sampler
from pnode._rhs.graph.hooks import suspend_hooks

MIN_JUMP_SIZE = 5e-4  # Relative to the largest absolute value of the history.
MAX_HISTORY_SAMPLES = 256
MAX_PANEL_DEPTH = 16
# In a low-precision dtype, a jump must also exceed this multiple of the machine epsilon.
_MIN_JUMP_IN_EPS = 1e3
# A panel contains a jump if its roughness keeps this fraction over the last four bisections. The
# fourth difference across a jump varies by a factor of 3 with the position of the jump.
_MIN_ROUGHNESS_RATIO = 0.3

# Jump times coincide if they are at most this many rounding margins apart.
_COINCIDENCE_MARGINS = 3
# The relative tolerance within which two jump times have the same derivative.
_DERIVATIVE_TOLERANCE = 1e-3


class _Panel(NamedTuple):
    """A subinterval of the history, with five equally spaced samples.

    Attributes:
        priority: The negated roughness, which is the largest absolute fourth difference.
        start: The left end, as a fraction of the history's time range.
        values: The flattened samples.
        roughnesses: The roughness of each enclosing panel, outermost first, and then of this one.
    """

    priority: float
    start: float
    values: list[Tensor]
    roughnesses: tuple[float, ...]


def check_distinct_jumps(times: Tensor, margin: float, time_range: tuple[float, float]) -> None:
    """Check that jump times which coincide also have the same derivatives.

    The solve observes only the combined jump of f, and cannot divide it between two such times.

    Args:
        times: The jump times, which may require a gradient.
        margin: The largest rounding error of a time.
        time_range: The interval outside of which jumps are ignored.

    Raises:
        ValueError: Two times coincide, and would separate if the parameters changed.
    """
    times = times[(times > min(time_range)) & (times < max(time_range))]
    if not times.requires_grad:
        return
    sorted_times, sort_indices = times.detach().sort()
    is_coincident = sorted_times.diff() <= _COINCIDENCE_MARGINS * margin
    if not is_coincident.any():
        return

    # Differentiate the times along a random direction of their leaves, by double backward.
    cotangent = torch.zeros_like(times, requires_grad=True)
    sample_like = make_seeded_sampler()
    grads = _compute_input_grads(times, cotangent, 0)
    product = sum((grad * sample_like(grad)).real.sum() for grad in grads)
    derivatives = torch.autograd.grad(product, cotangent)[0][sort_indices]  # type: ignore[arg-type]
    tolerance = _DERIVATIVE_TOLERANCE * derivatives.abs().max()
    is_ambiguous = is_coincident & (derivatives.diff().abs() > tolerance)
    if is_ambiguous.any():
        raise ValueError(
            f"Two jumps, from jumps= or from Signals, coincide at "
            f"t={sorted_times[1:][is_ambiguous][0]:g} but depend differently on the parameters, so "
            "their gradients cannot be separated. Offset one of them slightly. Do not list the "
            "jumps of a Signal in jumps=."
        )


def has_nonzero_gradient(tensor: Tensor, first_sequence_nr: int) -> bool:
    """Return whether `tensor` has a nonzero gradient with respect to any of its inputs.

    Args:
        tensor: The result of a computation.
        first_sequence_nr: Autograd's sequence number when that computation began. Earlier nodes
            count as inputs.
    """
    if not tensor.requires_grad:
        return False
    with disable_collectives():
        cotangent = make_seeded_sampler()(tensor)
        grads = _compute_input_grads(tensor, cotangent, first_sequence_nr)
        return any(grad.any() for grad in grads)


def _compute_input_grads(output: Tensor, cotangent: Tensor, first_sequence_nr: int) -> list[Tensor]:
    """Backpropagate to the leaves and to the nodes that precede `first_sequence_nr`.

    The gradients are differentiable if `cotangent` requires a gradient. Unused inputs are omitted.
    """
    edges: list[Any] = [get_gradient_edge(output)[:2]]
    input_edges = []
    visited = set()
    for node, output_index in edges:  # A breadth-first search, which appends to `edges`.
        if node is None or (node, output_index) in visited:
            continue
        visited.add((node, output_index))
        if hasattr(node, "variable") or node._sequence_nr() < first_sequence_nr:
            input_edges.append(GradientEdge(node, output_index))
        else:
            edges += node.next_functions
    leaves = (edge.node.variable for edge in input_edges if hasattr(edge.node, "variable"))
    with suspend_hooks(leaves):
        grads = torch.autograd.grad(
            output,
            input_edges,
            cotangent,
            retain_graph=True,
            create_graph=cotangent.requires_grad,
            allow_unused=True,
        )
    return [grad for grad in grads if grad is not None]


def check_history_continuity(
    history: Callable[[float], Sequence[Tensor]],
    time_range: tuple[float, float],
    layout: StateLayout,
) -> None:
    """Search the history for a jump, by repeated bisection of the roughest panel.

    Bisection reduces the roughness of a continuous function, but not that of a jump.

    Raises:
        ValueError: A jump was found.
    """
    start_time = time_range[0]
    duration = time_range[1] - time_range[0]
    sample_count = 0

    def sample_history(fraction: float) -> Tensor:
        nonlocal sample_count
        sample_count += 1
        leaves = history(start_time + fraction * duration)
        return torch.cat([leaf.detach().reshape(-1) for leaf in leaves])

    def make_panel(start: float, values: list[Tensor], enclosing: tuple[float, ...]) -> _Panel:
        roughness = layout.max_abs(torch.stack(values).diff(4, dim=0))
        return _Panel(-roughness, start, values, (*enclosing, roughness))

    # Two adjacent panels share a sample, so they have nine together.
    values = [sample_history(index / 8) for index in range(9)]
    relative_threshold = max(MIN_JUMP_SIZE, _MIN_JUMP_IN_EPS * layout.eps)
    threshold = relative_threshold * layout.max_abs(torch.stack(values))
    panels = sorted([make_panel(0.0, values[:5], ()), make_panel(0.5, values[4:], ())])
    while -panels[0].priority > threshold and sample_count < MAX_HISTORY_SAMPLES:
        _, start, values, roughnesses = heapq.heappop(panels)
        depth = len(roughnesses)
        if depth < MAX_PANEL_DEPTH:
            width = 0.5**depth
            midpoints = [sample_history(start + width * index / 8) for index in (1, 3, 5, 7)]
            values = [*chain(*zip(values, midpoints, strict=False)), values[-1]]
            heapq.heappush(panels, make_panel(start, values[:5], roughnesses))
            heapq.heappush(panels, make_panel(start + width / 2, values[4:], roughnesses))
        elif roughnesses[-1] > _MIN_ROUGHNESS_RATIO * roughnesses[-5]:
            raise ValueError(
                f"The history jumps near t={start_time + start * duration:.4g}, and the gradient "
                "of the delays would omit that jump. List the history's jumps in jumps=, or use a "
                'pnode.Signal with kind="hold" as the history.'
            )
