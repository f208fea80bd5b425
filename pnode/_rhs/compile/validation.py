"""Validation that one fixed graph represents f, by capturing f twice with different inputs."""

import sys
from typing import Any

import torch
from torch import Tensor

from pnode._core.results import TraceError
from pnode._core.types import Leaves
from pnode._rhs.captures.side_effects import SideEffectState
from pnode._rhs.compile.capture import GraphRecorder
from pnode._rhs.compile.codegen import generate_program
from pnode._rhs.compile.counters import is_counter_tensor
from pnode._rhs.compile.joint_graph import JointGraph
from pnode._rhs.compile.probe import INCONSISTENT_CALLS_MESSAGE, Observation, Probe

_PERTURBATION_FACTOR = 1 - 2**-6
# The tolerance for a slope, in units of machine epsilon times its mean magnitude.
_TOLERANCE_FACTOR = 100


def capture_validated_graph(
    probe: Probe, observation: Observation, captured_tensors: dict[str, Tensor]
) -> JointGraph:
    """Capture the joint graph of f and its VJP, and check that it is independent of the inputs.

    Args:
        probe: Evaluates f.
        observation: The result of observing f in its current state.
        captured_tensors: The captured tensors of `observation`, by path.

    Raises:
        TraceError: The two captures differ, or the graph does not reproduce the results of f.
    """
    written_tensors = observation.written_tensors
    if probe.limits.is_pure:  # Its observation does not list the additions to scalar counters.
        written_tensors = list(filter(is_counter_tensor, observation.captured_tensors))
    side_effects = SideEffectState(
        observation.generators,
        [tensor.data for tensor in written_tensors],
        sys.maxsize,
        is_observable=False,
        has_unversioned_writes=True,
    )
    start_time, end_time = probe.time_range
    with side_effects.preserve_state():
        joint = capture_graph(probe, start_time, probe.leaves, captured_tensors)

    # The second capture has different values in every input, and different random numbers.
    perturbed_leaves = [leaf * _PERTURBATION_FACTOR for leaf in probe.leaves]
    with side_effects.preserve_state():
        for generator in observation.generators:
            torch.rand(1, generator=generator, device=generator.device)
        with side_effects.preserve_state():
            second_joint = capture_graph(probe, end_time, perturbed_leaves, captured_tensors)
        if not joint.is_equivalent(second_joint):
            raise TraceError(INCONSISTENT_CALLS_MESSAGE)
        arguments = probe.make_arguments(end_time, perturbed_leaves)
        _check_slopes(second_joint, arguments, captured_tensors)
    return joint


def capture_graph(
    probe: Probe, t: float, leaves: Leaves, captured_tensors: dict[str, Tensor]
) -> JointGraph:
    """Return the joint graph of one evaluation of f and its VJP at `t` and `leaves`."""
    recorder = GraphRecorder(captured_tensors, probe.limits)
    probe.run_function(recorder, t, leaves, list(captured_tensors.values()))
    return recorder.joint


def _check_slopes(
    joint: JointGraph, arguments: list[Tensor], captured_tensors: dict[str, Tensor]
) -> None:
    """Raise TraceError unless running `joint` on `arguments` reproduces its recorded slopes.

    Code that bypasses PyTorch's dispatcher, such as a C extension, is missing from the graph.
    """
    outputs = joint.output.args
    slope_nodes: Any = outputs[0]
    expected_slopes = [node.meta["value"] for node in slope_nodes]
    joint.output.args = (slope_nodes, [], [])
    program = generate_program(joint)
    joint.output.args = outputs
    with torch.no_grad(), torch._C._DisableAutocast():
        detached_tensors = [captured_tensors[path].detach() for path in program.captured_paths]
        forward, _ = program.bind(*detached_tensors)
        actual_slopes, _ = forward(*(argument.detach() for argument in arguments))
        for actual, expected in zip(actual_slopes, expected_slopes, strict=True):
            finite_magnitudes = expected.abs().nan_to_num(nan=0, posinf=0)
            mean_magnitude = finite_magnitudes.sum().item() / max(1, actual.numel())
            tolerance = _TOLERANCE_FACTOR * torch.finfo(actual.dtype).eps * mean_magnitude
            if not torch.allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=True):
                raise TraceError(
                    "its trace returns a different result, so it runs code outside torch's "
                    "operators or seeds a generator"
                )
