"""The `Problem` of one segment."""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from pnode._batch.equation import BatchEquation
from pnode._batch.evaluator import BatchEvaluator
from pnode._batch.gradient_error import SampleErrorEstimator
from pnode._batch.loop import BatchLoop, SegmentProgress
from pnode._batch.refinement import run_batch_adjoint
from pnode._batch.time_grid import BatchTimeGrid
from pnode._core.results import Stats
from pnode._core.types import Leaves
from pnode._equations.problem_builder import build_problem
from pnode._integrator.problem import Problem, StepRecord
from pnode._integrator.time_grid import TimeGrid


@dataclass(frozen=True, kw_only=True)
class BatchProblem(Problem):
    """A problem in unit time, whose time grid knows which steps are interpolated."""

    is_batched = True

    def has_dense_output(self, record: StepRecord) -> bool:
        """Return whether any sample is interpolated inside the step."""
        assert isinstance(self.time_grid, BatchTimeGrid)
        return self.time_grid.get_step(record.interval).has_dense_output


def build_batch_problem(
    equation: BatchEquation,
    y0: Leaves,
    time_grid: BatchTimeGrid,
    progress: SegmentProgress,
    stats: Stats,
) -> BatchProblem:
    """Return the problem whose forward pass is a `BatchLoop` that reports to `progress`."""
    points = time_grid.sample_points
    # A tracer perturbs its example, so that must lie well inside the interval.
    example_times = time_grid.signs * (points.values[:, 0] + points.values[:, 1]) / 2
    system, time_vector = equation.make_system(
        example_times, needs_time_grad=points.tensor is not None
    )
    config = progress.config
    # The substeps of the whole batch are in unit time, so `min_step` can only forbid them all.
    can_subdivide = config.refines_gradient and config.max_step >= 2 * config.min_step
    problem = build_problem(
        system,
        equation.samples.layout,
        y0,
        time_grid,
        replace(config, min_step=0.0, refines_gradient=can_subdivide),
        stats,
        extensions=[progress.writer.extension],
    )
    parts = {field.name: getattr(problem, field.name) for field in fields(problem)}
    for name in ("time_grid", "stats", "rebuild", "step_starts"):
        del parts[name]
    parts["evaluator"] = BatchEvaluator(
        problem.evaluator, equation, time_grid, time_vector, config.interpolant.nodes
    )
    parts["estimator_type"] = SampleErrorEstimator
    parts["run_controlled_adjoint"] = partial(run_batch_adjoint, config)
    problem = BatchProblem(
        time_grid=time_grid, stats=stats, rebuild=partial(_rebuild_problem, parts), **parts
    )
    return replace(problem, loop_type=partial(BatchLoop, progress))


def _rebuild_problem(parts: dict[str, Any], time_grid: TimeGrid, stats: Stats) -> BatchProblem:
    """Return the problem that has the fields `parts` on a subdivided grid."""
    new_parts: dict[str, Any] = parts | {
        "evaluator": parts["evaluator"].rebuild(time_grid),
        "extensions": [extension.rebuild(time_grid, stats) for extension in parts["extensions"]],
    }
    rebuild = partial(_rebuild_problem, parts)
    return BatchProblem(time_grid=time_grid, stats=stats, rebuild=rebuild, **new_parts)
