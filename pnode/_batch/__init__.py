"""Batches of independent problems, in which each sample has its own times, steps and events.

PETSc steps the whole batch in *unit time* s. Step n goes from s = n to s = n + 1, and solves
dy/ds = h f(t + (s - n) h, y), where t and h have one entry for each sample. A sample that has
finished, or whose step was rejected, has h = 0. The adjoint loop, the trajectory, the checkpoint
schedules and the subdivision of steps see only that equation.

A *segment* is one such solve. It ends when every sample has reached its last time or an event. The
next segment starts from the states that the resets return.

Modules:
    driver: Validation, the handling of failed samples, and the `Solution`.
    chain: The sequence of segments of one solve, and its outputs and dense output.
    segment: One segment, and its differentiable results.
    problem: The `Problem` of one segment.
    loop: The forward loop, which accepts or rejects the step of each sample.
    controller: The error norm and the step size of each sample.
    evaluator: The equation in unit time.
    equation: The user's functions, and the checks that probe them.
    cost: A running cost, as a further part of the state.
    time_grid: The steps in unit time.
    times: The output times and the grid points of each sample.
    implicit_stages: The samples that Newton's method cannot solve.
    step_limits: The counts of each sample's steps, and their limits.
    output_writer: The outputs and the event states in each step.
    outputs: The interpolated outputs and their adjoint.
    event_search: The first event of each sample in a step.
    events: The gradient of the event times, and the resets.
    refinement: The backward pass, which subdivides the steps of each sample that needs it.
    gradient_error: The error estimate of each sample's adjoint.
    parameter_slices: The error estimate of each sample's slice of a parameter.
    samples: The entries of each sample in a flat vector.
    failures: The samples that failed, and their error message.
"""
