"""A trace updates f's counters as eager mode does, and never serves an f that reads one."""

import threading
import types

import pytest
import torch
from reference import assert_same, with_gradients
from torch import nn

import pnode

TIMES = torch.tensor([0.0, 0.4, 1.0], dtype=torch.float64)
FIXED_STEPS = {"method": "rk4", "step_size": 0.125}
GLOBAL_COUNT = 0


class CountingField(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.nfe = 0

    def forward(self, t, y):
        self.nfe += 1
        return self.linear(y).tanh()


class BufferField(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("_num_evals", torch.tensor(0.0))

    def forward(self, t, y):
        self._num_evals += 1
        return -y.sin()


class NestedField(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = CountingField()
        self.nfe = 0
        self.row_count = 0.0

    def forward(self, t, y):
        self.nfe = self.nfe + 1
        self.row_count += y.shape[0] / 3
        return self.inner(t, self.inner(t, y))


class InheritedCounter:
    nfe = 0

    def __call__(self, t, y):
        self.nfe += 1
        return -y.sin()


def make_module_case(cls, read_count):
    f = cls()
    return f, lambda: read_count(f)


def make_closure_case():
    count = 0

    def f(t, y):
        nonlocal count
        count += 1
        return -y.sin()

    return f, lambda: count


def make_global_case():
    def f(t, y):
        global GLOBAL_COUNT
        GLOBAL_COUNT += 1
        return -y.sin()

    initial_count = GLOBAL_COUNT
    return f, lambda: GLOBAL_COUNT - initial_count


def make_item_case():
    counts = {"calls": 0, "rate": 0.5}
    call_counts = [0]

    def f(t, y):
        counts["calls"] += 1
        call_counts[0] += 2
        return -counts["rate"] * y.sin()

    return f, lambda: (counts["calls"], call_counts[0])


CASES = {
    "attribute": lambda: make_module_case(CountingField, lambda f: f.nfe),
    "buffer": lambda: make_module_case(BufferField, lambda f: f._num_evals.item()),
    "nested": lambda: make_module_case(NestedField, lambda f: (f.nfe, f.row_count, f.inner.nfe)),
    "inherited": lambda: make_module_case(InheritedCounter, lambda f: (f.nfe, type(f).nfe)),
    "closure": make_closure_case,
    "global": make_global_case,
    "items": make_item_case,
}


def run_training_steps(make_case, **options):
    """Return the compilers, the counts after each pass, and the results of two training steps."""
    torch.manual_seed(0)
    f, read_count = make_case()
    compilers, counts, results = set(), [], []
    for _ in range(2):
        y0 = torch.rand(2, 3, requires_grad=True)
        solution = pnode.solve(f, y0, TIMES, **options)
        compilers.add(solution.stats.compiler)
        counts.append(read_count())
        results.append(with_gradients(solution.ys, [y0]))
        counts.append(read_count())
    return compilers, counts, results


def assert_counts_like_eager(make_case, compile, **options):
    compilers, counts, results = run_training_steps(make_case, compile=compile, **options)
    _, expected_counts, expected_results = run_training_steps(make_case, compile=False, **options)
    assert compilers == {"trace"}
    assert counts == expected_counts
    assert counts[0] != counts[2]
    assert_same(results, expected_results, 1e-9)


@pytest.mark.parametrize("compile", [None, True])
@pytest.mark.parametrize("name", CASES)
def test_counter_matches_eager_with_checkpoints(name, compile):
    checkpoints = pnode.Checkpoints(ram=2)
    assert_counts_like_eager(CASES[name], compile, checkpoints=checkpoints, **FIXED_STEPS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("attribute", {"rtol": 1e-4}),
        ("buffer", {"rtol": 1e-4}),
        ("attribute", {"rtol": 1e-4, "batched": True}),
        ("closure", {"method": "stiff", "step_size": 0.5}),
        ("attribute", {"event": lambda t, y: y[0, 0] + 5, **FIXED_STEPS}),
    ],
)
def test_counter_matches_eager_with_stored_graphs(name, options):
    assert_counts_like_eager(CASES[name], None, **options)


READERS = {
    "comparison": lambda state, y: y if state.nfe > 10 else -y,
    "factor": lambda state, y: -y / (1 + 0.01 * state.nfe),
    "argument": lambda state, y: -y.clamp(max=state.nfe),
    "parity": lambda state, y: y * (1, -1)[state.nfe % 2],
    "key": lambda state, y: y * {11: 2.0}.get(state.nfe, -1.0),
    "string": lambda state, y: -y * len(f"{state.nfe}"),
    "sum": lambda state, y: y if state.nfe + 1 == 12 else -y,
}


@pytest.mark.parametrize("name", READERS)
def test_f_that_reads_its_counter_is_not_traced(name):
    state = types.SimpleNamespace()
    read_counter = READERS[name]

    def f(t, y):
        state.nfe += 1
        return read_counter(state, y)

    def solve(compile):
        state.nfe = 0
        solution = pnode.solve(f, torch.ones(3), TIMES, compile=compile, **FIXED_STEPS)
        return solution.ys, torch.tensor(state.nfe)

    assert_same(solve(compile=None), solve(compile=False), 0)
    with pytest.raises(pnode.TraceError, match="at each call"):
        solve(compile=True)
    assert state.nfe == 0


class LimitError(Exception):
    pass


class LimitedField(CountingField):
    def forward(self, t, y):
        slope = super().forward(t, y)
        if self.nfe >= 40:
            raise LimitError(self.nfe)
        return slope


@pytest.mark.parametrize("compile", [None, True, False])
def test_limit_on_a_counter_raises_in_the_same_call(compile):
    f = LimitedField()
    stats = pnode.solve(f, torch.ones(3), TIMES, compile=compile, **FIXED_STEPS).stats
    assert stats.compiler == ("eager" if compile is False else "trace")
    with pytest.raises(LimitError, match="40"):
        pnode.solve(f, torch.ones(3), TIMES, compile=compile, **FIXED_STEPS)
    assert f.nfe == 40


@pytest.mark.slow
def test_counter_matches_eager_when_the_gradient_is_refined():
    def count_evaluations(compile):
        f = InheritedCounter()
        y0 = torch.zeros(1, requires_grad=True)  # The steps do not resolve this equilibrium.
        solution = pnode.solve(f, y0, [0, 20], compile=compile)
        solution.ys[-1].sum().backward()
        assert solution.stats.refined_steps
        return f.nfe

    assert count_evaluations(compile=None) == count_evaluations(compile=False)


def test_f_that_reads_its_buffer_counter_matches_eager():
    class ScheduledField(BufferField):
        def forward(self, t, y):
            return super().forward(t, y) + 0.01 * self._num_evals

    def make_case():
        return make_module_case(ScheduledField, lambda f: f._num_evals.item())

    checkpoints = pnode.Checkpoints(ram=2)
    assert_counts_like_eager(make_case, None, checkpoints=checkpoints, **FIXED_STEPS)


@pytest.mark.parametrize("compile", [None, True])
def test_f_that_reads_the_counter_of_the_cost_is_not_traced(compile):
    state = types.SimpleNamespace(count=0)

    def f(t, y):
        return y if state.count > 10 else -y

    def cost(t, y):
        state.count += 1
        return y.sum()

    if compile:
        with pytest.raises(pnode.TraceError, match="count"):
            pnode.solve(f, torch.ones(3), TIMES, cost=cost, compile=True)
    else:
        assert "count" in pnode.solve(f, torch.ones(3), TIMES, cost=cost).stats.eager_reason


def test_f_that_reads_the_counter_of_an_event_is_not_traced():
    state = types.SimpleNamespace(count=0)

    def event(t, y):
        state.count += 1
        return y[0] + 5

    def f(t, y):
        return -0.01 * state.count * y

    solution = pnode.solve(f, torch.ones(3), TIMES, event=event, **FIXED_STEPS)
    assert "event" in solution.stats.eager_reason


def test_event_sees_the_current_count():
    def compute_event_time(compile):
        state = types.SimpleNamespace(nfe=0)

        def f(t, y):
            state.nfe += 1
            return torch.ones_like(y)

        def event(t, y):
            return y[0] - 1.5 + 1e-3 * min(state.nfe, 12)

        solution = pnode.solve(f, torch.ones(1), TIMES, event=event, compile=compile, **FIXED_STEPS)
        assert solution.stats.compiler == ("trace" if compile is None else "eager")
        return solution.event_t

    assert_same(compute_event_time(compile=None), compute_event_time(compile=False))


def test_threads_that_share_a_model_lose_no_count():
    f = CountingField()
    evaluation_counts = []

    def run_solves(batch_size):
        for _ in range(3):
            stats = pnode.solve(f, torch.ones(batch_size, 3), TIMES, **FIXED_STEPS).stats
            evaluation_counts.append(stats.f_evals if stats.compiler == "trace" else None)

    threads = [threading.Thread(target=run_solves, args=(size,)) for size in (4, 5, 6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(evaluation_counts) == 9
    assert f.nfe == sum(evaluation_counts)


@pytest.mark.parametrize("name", ["view", "parameter", "cumulative batch norm"])
def test_addition_to_a_tensor_that_is_no_counter_matches_eager(name):
    def compute_results(compile):
        counts = torch.zeros(2)
        weight = nn.Parameter(torch.zeros(()))
        norm = nn.BatchNorm1d(2, momentum=None)
        f = {
            "view": lambda t, y: counts[0].add_(1) * 0 - y,
            "parameter": lambda t, y: weight.data.add_(0.1).clone() * y,
            "cumulative batch norm": lambda t, y: norm(y),
        }[name]
        ys = pnode.solve(f, torch.eye(2), TIMES, compile=compile, **FIXED_STEPS).ys
        return ys, counts, weight, list(norm.buffers())

    assert_same(compute_results(compile=None), compute_results(compile=False), 0)
