"""Compare the solvers of one benchmark case: match their accuracy, then time them interleaved."""

import math
import signal
import time
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch._dynamo.config
import torch._functorch.config
from case import (
    OPTIONAL_SOLVERS,
    PNODE_DEFAULT,
    REFERENCE,
    TORCH_COMPILE,
    TORCHDIFFEQ,
    PartialRun,
    is_pnode,
    is_torch_peer,
)
from measure import compute_speedup

import pnode

# Without a target error, pnode's error may be this plus twice torchdiffeq's.
PNODE_ERROR_TOLERANCE = 1e-3
# A peer that is slower than the fastest peer by this factor is interrupted, or is timed no further.
MAX_PEER_SLOWDOWN = 1.3
# A peer is exempt from that until it has run for this long, because short runs are noisy.
MIN_PEER_SECONDS = 0.25
MIN_ROUND_COUNT = 5


@dataclass(kw_only=True)
class SolverResult:
    """The measurements of one solver in one case.

    Attributes:
        error: The larger of the relative errors of the outputs and of the gradient.
        is_accurate: Whether `error` meets the target. If not, `seconds` is only a lower bound.
        is_extrapolated: Whether the solver's run is a `PartialRun`.
        first_run_seconds: The time of the first run, including tracing or compilation.
        seconds: The median time of a run.
        round_count: The number of timed runs.
        speedup: The time of the fastest PyTorch peer divided by this solver's.
        compiler: For pnode, the distinct values of `stats.compiler` in the solves of a run.
    """

    error: float
    is_accurate: bool
    is_extrapolated: bool
    first_run_seconds: float
    seconds: float = 0.0
    round_count: int = 0
    speedup: float = 0.0
    compiler: str = ""


@contextmanager
def enforce_timeout(seconds):
    """Raise `TimeoutError` in the body after `seconds`, which may be infinite."""

    def raise_timeout(signal_number, frame):
        raise TimeoutError(f"it takes over {seconds:.1f} s, so it cannot be the fastest peer")

    previous_handler = signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, seconds if math.isfinite(seconds) else 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def flatten_arrays(arrays):
    """Concatenate tensors or NumPy arrays into one float64 vector."""
    host_arrays = (x.detach().cpu().double() if torch.is_tensor(x) else x for x in arrays)
    return np.concatenate([np.asarray(array).ravel() for array in host_arrays], dtype=float)


def execute_run(run):
    """Return the results of `run` as float64 vectors, its seconds, and how pnode ran f in it."""
    compilers = set()
    initialize_solution = pnode.Solution.__init__

    def record_compiler(solution, *args, **kwargs):
        initialize_solution(solution, *args, **kwargs)
        compilers.add(solution.stats.compiler)

    # `odeint` and the layers do not return the statistics of their solves.
    with mock.patch.object(pnode.Solution, "__init__", record_compiler):
        start_time = time.perf_counter()
        run_output = run()
        seconds = time.perf_counter() - start_time
    return list(map(flatten_arrays, run_output or ())), seconds, ", ".join(sorted(compilers))


class RunSelector:
    """Selects the loosest accurate run of each solver in one case."""

    def __init__(self, reference_run):
        self.reference_run = reference_run
        self.reference_outcome = execute_run(reference_run) if reference_run else None
        self.fastest_peer_seconds = math.inf

    def compute_error(self, vectors):
        """Return the largest relative error of `vectors`, or 0 if there is nothing to compare."""
        if not vectors:
            return 0.0
        with np.errstate(over="ignore", invalid="ignore"):  # An unstable run overflows.
            errors = [
                np.linalg.norm(vector - expected) / np.linalg.norm(expected)
                for vector, expected in zip(vectors, self.reference_outcome[0], strict=True)
            ]
        return float(np.max(errors))

    def get_timeout(self, label):
        """Return the timeout of a solver's run. A run that may include compilation has none."""
        if not is_torch_peer(label) or TORCH_COMPILE in label:
            return math.inf
        return MAX_PEER_SLOWDOWN * self.fastest_peer_seconds + MIN_PEER_SECONDS

    def select_run(self, label, candidate_runs, max_error):
        """Return the first of `candidate_runs` that meets `max_error`, and its `SolverResult`.

        If none does, return the last one that succeeded. If all fail, or if one exceeds the
        timeout, return None.
        """
        selection = None
        for run in candidate_runs:
            try:
                with enforce_timeout(self.get_timeout(label)):
                    is_reference = run is self.reference_run
                    outcome = self.reference_outcome if is_reference else execute_run(run)
            except TimeoutError as exception:
                print(f"  {label} was interrupted: {exception}")
                return None
            except (AssertionError, RuntimeError) as exception:
                # A loose setting or a peer may fail, but pnode must not fail at its only setting.
                if len(candidate_runs) == 1 and is_pnode(label):
                    raise
                print(f"  {label} failed: {str(exception).strip()[:100]!r}")
                continue
            vectors, seconds, compiler = outcome
            error = self.compute_error(vectors)
            result = SolverResult(
                error=error,
                is_accurate=error <= max_error,
                is_extrapolated=isinstance(run, PartialRun),
                first_run_seconds=seconds,
                compiler=compiler,
            )
            selection = (run, result)
            if result.is_accurate:
                if is_torch_peer(label):
                    self.fastest_peer_seconds = min(self.fastest_peer_seconds, seconds)
                break
        return selection


def run_and_synchronize(run):
    run_output = run()
    torch.cuda.synchronize()
    return run_output


def make_solvers_on_device(case, dtype, device):
    """Return the solvers of `case`. On a GPU, each run waits until its kernels have finished."""
    if device == "cpu":
        return case.make_solvers(dtype)
    with torch.device(device):
        solvers = case.make_solvers(dtype)
    return {
        label: [partial(run_and_synchronize, run) for run in runs]
        for label, runs in solvers.items()
    }


def select_runs(case, solvers, dtype, skipped_solvers):
    """Select each solver's loosest accurate run, and return the runs and the results by label."""
    (reference_run,) = solvers.get(REFERENCE, [None])
    selector = RunSelector(reference_run)
    runs = {}
    results = {}
    target_error = case.target_error
    for label, run_iterable in solvers.items():
        if label == REFERENCE or any(substring in label for substring in skipped_solvers):
            continue
        candidate_runs = list(run_iterable)
        # A solver with one run has pnode's method and setting, so any error is acceptable.
        has_target = case.target_error is not None or len(candidate_runs) > 1
        max_error = target_error if has_target else math.inf
        selection = selector.select_run(label, candidate_runs, max_error)
        if selection is not None:
            runs[label], results[label] = selection
        if target_error is None:  # pnode's default is the first solver.
            target_error = max(2 * results[PNODE_DEFAULT].error, 100 * torch.finfo(dtype).eps)
    return runs, results


def check_pnode_accuracy(case, results):
    """Raise `AssertionError` if a pnode variant disagrees with the reference."""
    if case.target_error is not None:
        max_error = case.target_error
    elif TORCHDIFFEQ in results:
        max_error = PNODE_ERROR_TOLERANCE + 2 * results[TORCHDIFFEQ].error
    else:
        max_error = PNODE_ERROR_TOLERANCE
    for label in filter(is_pnode, results):
        error = results[label].error
        assert error <= max_error, f"{label} has the error {error:.0e}, above {max_error:.0e}"


def time_solvers(runs, timing_seconds):
    """Time `runs` in interleaved rounds, and return the times of a whole solve by label.

    The rounds last for `timing_seconds`, and there are at least `MIN_ROUND_COUNT`. A solver leaves
    them once it alone has run for `timing_seconds`, and so does a peer that cannot be the fastest.
    """
    times = {label: [] for label in runs}
    total_seconds = dict.fromkeys(runs, 0.0)

    def needs_another_round(label):
        if is_torch_peer(label) and total_seconds[label] > MIN_PEER_SECONDS:
            fastest_seconds = min(min(times[peer]) for peer in filter(is_torch_peer, runs))
            if min(times[label]) > MAX_PEER_SLOWDOWN * fastest_seconds:
                return False
        return total_seconds[label] < timing_seconds

    labels = list(runs)
    round_count = 0
    while labels and (
        round_count < MIN_ROUND_COUNT or sum(total_seconds[x] for x in labels) < timing_seconds
    ):
        for label in labels:
            run = runs[label]
            start_time = time.perf_counter()
            run()
            seconds = time.perf_counter() - start_time
            total_seconds[label] += seconds
            times[label].append(seconds / (run.fraction if isinstance(run, PartialRun) else 1))
        # Each round starts with a different solver, to balance the effects of the order.
        labels = list(filter(needs_another_round, labels[1:] + labels[:1]))
        round_count += 1
    return times


def compare_solvers(
    case, dtype, timing_seconds, *, extra_solvers=(), excluded_solvers=(), device="cpu"
):
    """Measure the solvers of `case` at equal accuracy.

    Args:
        case: The `Case` to run.
        dtype: The dtype of the models and states, unless the case has its own.
        timing_seconds: The approximate duration of the timing rounds. With 0, there is one round.
        extra_solvers: The elements of `OPTIONAL_SOLVERS` to run in addition to the case's.
        excluded_solvers: A solver is skipped if its label contains one of these strings.
        device: The device of the models and states.

    Returns:
        A dict from solver labels to `SolverResult`s.
    """
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # torchdiffeq's adjoint retains its graphs.
    # Otherwise torch.compile would recompile f whenever it increments a counter.
    torch._dynamo.config.allow_unspec_int_on_nn_module = True
    dtype = case.dtype or dtype
    skipped_solvers = set(OPTIONAL_SOLVERS) - {*case.extra_solvers, *extra_solvers}
    solvers = make_solvers_on_device(case, dtype, device)
    runs, results = select_runs(case, solvers, dtype, skipped_solvers.union(excluded_solvers))
    check_pnode_accuracy(case, results)

    times = time_solvers(runs, timing_seconds)
    peer_times = min((times[label] for label in filter(is_torch_peer, times)), key=np.median)
    for label, result in results.items():
        result.seconds = float(np.median(times[label]))
        result.round_count = len(times[label])
        if is_pnode(label) and timing_seconds:
            # The policy for automatic tracing may have changed its decision since the first run.
            _, _, result.compiler = execute_run(runs[label])
        if result.round_count == len(peer_times):
            result.speedup = float(compute_speedup(times[label], peer_times))
        else:
            result.speedup = float(np.median(peer_times)) / result.seconds
    return results
