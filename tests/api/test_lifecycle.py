"""NeuralODE, copies of models, threads, subprocesses, and the lifetime of a solve's memory."""

import copy
import gc
import io
import pickle
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference import VectorField, assert_same, compute_loss, integrate, run_script, with_gradients
from torch import nn

import pnode


@pytest.mark.parametrize("solver_config", ["graphs", "few-states", "traced-states"], indirect=True)
def test_layer_returns_final_state_or_trajectory(solver_config):
    f = VectorField()
    y0 = torch.randn(2, 3)
    t = torch.linspace(0, 1, 5)
    layer = pnode.NeuralODE(f, method="rk4", step_size=0.25, **solver_config)
    expected = integrate(f, y0, t)
    assert_same((layer(y0), layer(y0, t)), (expected[-1], expected))
    assert layer.stats.steps == 4
    assert_same(*(with_gradients(y, layer.parameters()) for y in (layer(y0), expected[-1])))


def test_layer_learns_times_and_jumps_with_dict_state():
    t = nn.Parameter(torch.tensor([0.0, 2.0]))
    jump = nn.Parameter(torch.tensor(0.5))
    layer = pnode.NeuralODE(lambda t, y: {"x": 1.0 + (t > 0.5)}, t, jumps=jump)
    layer({"x": torch.zeros(())})["x"].backward()
    assert_same([p.grad for p in layer.parameters()], [torch.tensor([-1.0, 2]), torch.tensor(-1.0)])


def test_layer_validates_settings_on_construction():
    with pytest.raises(TypeError, match="Did you mean 'step_size'"):
        pnode.NeuralODE(VectorField(), stepsize=0.1)
    with pytest.raises(ValueError, match="Unknown method"):
        pnode.NeuralODE(VectorField(), method="rk5")


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


def copy_by_saving(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    ("make_copy", "solver_config"),
    [
        (copy.deepcopy, "graphs"),
        (copy.deepcopy, "petsc"),
        (copy.deepcopy, "traced-states"),
        (copy_by_pickling, "states"),
        (copy_by_pickling, "stages"),
        (copy_by_pickling, "traced-graphs"),
        (copy_by_saving, "few-states"),
        (copy_by_saving, "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_copy_between_forward_and_backward_gives_same_gradients(make_copy, solver_config):
    layer = pnode.NeuralODE(VectorField(), **solver_config)
    y0 = torch.randn(2, 3)
    output = layer(y0)
    layer_copy = make_copy(layer)
    expected = with_gradients(output, layer.parameters())
    assert_same(with_gradients(layer_copy(y0), layer_copy.parameters()), expected, 0)


def test_state_dict_contains_only_the_equation():
    layer = pnode.NeuralODE(VectorField(), compile=True)
    layer(torch.randn(3))
    assert list(layer.state_dict()) == [f"equation.{key}" for key in VectorField().state_dict()]


@pytest.mark.parametrize(
    "solver_config",
    [
        "graphs",
        pytest.param("few-states", marks=pytest.mark.slow),
        pytest.param("petsc", marks=pytest.mark.slow),
        "traced-states",
    ],
    indirect=True,
)
def test_concurrent_solves_match_serial_solves(solver_config):
    f = VectorField()
    initial_states = torch.randn(8, 4, 3)

    def run(y0):
        return with_gradients(pnode.odeint(f, y0, [0, 0.4, 3], **solver_config), f.parameters())

    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(run, initial_states)), list(map(run, initial_states)), 1e-13)


@pytest.mark.parametrize(
    "solver_config", ["graphs", "stages", "petsc", "traced-few-states"], indirect=True
)
def test_backward_on_another_thread_gives_same_gradients(solver_config):
    f = VectorField()
    y0 = torch.randn(4, 3)
    local_ys, other_ys = (pnode.odeint(f, y0, [0, 1], **solver_config) for _ in range(2))
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(with_gradients, other_ys, f.parameters()).result()
    assert_same(result, with_gradients(local_ys, f.parameters()), 1e-13)


@pytest.mark.parametrize(
    ("ending", "solver_config"),
    [
        ("backward", "graphs"),
        ("dropped", "graphs"),
        ("backward", "states"),
        ("dropped", "few-states"),
        ("backward", "stages"),
        ("dropped", "petsc"),
        ("dropped", "traced-graphs"),
        ("backward", "traced-states"),
        ("backward", "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_solve_is_freed_without_garbage_collection(ending, solver_config):
    f = VectorField()
    f.code = torch.ones(3, requires_grad=True).exp()
    pnode.odeint(lambda t, y, f=f: f(t, y) * f.code, torch.randn(3), [0, 0.3, 1], **solver_config)
    gc.collect()
    gc.disable()
    try:
        solution = pnode.solve(
            lambda t, y, f=f: f(t, y) * f.code, torch.randn(3), [0, 0.3, 1], **solver_config
        )
        loss = compute_loss(solution.ys)
        stats = weakref.ref(solution.stats)
        del solution
        assert stats() is not None
        if ending == "backward":
            loss.backward()
        else:
            del loss
        assert stats() is None
    finally:
        gc.enable()


def test_odeint_adjoint_stores_no_graphs():
    live_tokens = weakref.WeakSet()

    class Token:
        pass

    def pack(tensor):
        token = Token()
        live_tokens.add(token)
        return token, tensor.detach()

    counts = []
    for odeint in (pnode.odeint, pnode.odeint_adjoint):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[1]):
            ys = odeint(VectorField(), torch.randn(3), [0, 1], method="rk4", step_size=0.05)
        counts.append(len(live_tokens))
        ys.sum().backward()
        assert not live_tokens
    assert counts[0] >= 80
    assert counts[1] == 0


@pytest.mark.slow
def test_ten_thousand_iterations_leak_no_memory_or_files(tmp_path):
    script = """
        import psutil, torch, pnode
        torch.set_num_threads(1)
        net = torch.nn.Linear(2, 2)

        def run_iteration(i):
            code = net(torch.ones(2))
            y0 = torch.ones(1 + i % 40, 2)  # More sizes than the stepper pool holds.
            f = lambda t, y: torch.tanh(net(y) * code)
            odeint = pnode.odeint if i % 2 else pnode.odeint_adjoint
            ys = odeint(f, y0, [0, 0.05, 0.1], first_step=0.1, rtol=1e-3, compile=i % 4 > 1)
            if i % 5:
                ys.sum().backward()
            if i % 7 == 0:
                try:
                    odeint(lambda t, y: 1 / 0, y0, [0, 1], method="euler")
                except ZeroDivisionError:
                    pass

        for i in range(11_000):
            if i == 1000:
                before = psutil.Process().memory_info().rss
            run_iteration(i)
        print(psutil.Process().memory_info().rss - before)
    """
    process = run_script(tmp_path, script)
    assert process.returncode == 0, process.stderr
    assert int(process.stdout) < 4 * 2**20
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_data_loader_workers_can_solve(context, tmp_path):
    script = """
        import sys, torch, pnode

        def decay(t, y):
            return -y

        class Trajectories(torch.utils.data.Dataset):
            def __len__(self):
                return 4

            def __getitem__(self, i):
                return pnode.odeint(decay, torch.ones(1), [0, 1])[-1]

        if __name__ == "__main__":
            layer = pnode.NeuralODE(decay)
            layer(torch.ones(1))
            loader = torch.utils.data.DataLoader(
                Trajectories(), 2, num_workers=2, multiprocessing_context=sys.argv[1]
            )
            print(*(layer(batch).mean().item() for _ in range(2) for batch in loader))
    """
    process = run_script(tmp_path, script, context)
    assert process.returncode == 0, process.stderr
    assert [float(x) for x in process.stdout.split()] == pytest.approx([0.1353353] * 4, rel=1e-5)


@pytest.mark.mpi
def test_ranks_solve_independently_without_comm(tmp_path):
    script = """
        import os, torch, pnode
        from mpi4py import MPI
        rate = torch.tensor(1.0 + MPI.COMM_WORLD.rank, requires_grad=True)
        pnode.odeint_adjoint(lambda t, y: -rate * y, torch.ones(1), [0, 1])[-1].backward()
        grads = MPI.COMM_WORLD.gather(rate.grad.item())
        if grads:
            print(*grads)
    """
    process = run_script(tmp_path, script, launcher=[shutil.which("mpiexec"), "-n", "2"])
    assert process.returncode == 0, process.stderr
    assert [float(x) for x in process.stdout.split()] == pytest.approx([-0.367879, -0.135335], 1e-5)


@pytest.mark.slow
def test_solve_preserves_user_signal_handlers(tmp_path):
    script = """
        import signal, torch, pnode
        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        pnode.odeint(lambda t, y: -y, torch.ones(1), [0, 1])
        signal.raise_signal(signal.SIGTERM)
    """
    assert run_script(tmp_path, script).stdout == "handled\n"


@pytest.mark.parametrize("compiled", ["model", "f"])
def test_torch_compile_gives_same_gradients(compiled):
    f = VectorField()
    y0 = torch.randn(2, 3)
    model = nn.Sequential(nn.Linear(3, 3), pnode.NeuralODE(f, method="rk4", step_size=0.5))
    expected = with_gradients(model(y0), model.parameters())
    if compiled == "model":
        model = torch.compile(model, backend="aot_eager")
    else:
        model[1].equation = torch.compile(f, backend="aot_eager")
    assert_same(with_gradients(model(y0), model.parameters()), expected)


@pytest.mark.parametrize(
    ("stored", "solver_config"),
    [
        ("solution", "graphs"),
        ("solution", "stages"),
        ("solution", "traced-states"),
        ("ys", "states"),
        ("ys", "petsc"),
        ("ys", "traced-graphs"),
        ("nested", "few-states"),
        ("nested", "traced-few-states"),
    ],
    indirect=["solver_config"],
)
def test_output_stored_on_model_does_not_retain_earlier_solves(stored, solver_config):
    class Model(VectorField):
        def slope(self, t, y):
            return super().forward(t, y)

        def forward(self, y):
            solution = pnode.solve(self.slope, y, [0, 1], step_size=0.5, **solver_config)
            values = {"solution": solution, "ys": solution.ys, "nested": {"a": [solution.ys]}}
            self.last = values[stored]
            return weakref.ref(solution.ys.grad_fn)

    model = Model()
    node_references = [model(torch.ones(3)) for _ in range(4)]
    assert [reference() is None for reference in node_references] == [True, True, True, False]


@pytest.mark.slow
def test_concurrent_first_solves_succeed(tmp_path):
    source = """
from concurrent.futures import ThreadPoolExecutor
import torch, pnode
solve = lambda k: pnode.odeint(lambda t, y: k + 0 * y, torch.zeros(1), [0, 1], method="euler")
print([ys[-1].item() for ys in ThreadPoolExecutor(4).map(solve, range(4))])
"""
    assert "[0.0, 1.0, 2.0, 3.0]" in run_script(tmp_path, source).stdout


def test_layer_with_adaptive_steps_runs_under_torch_compile():
    model = nn.Sequential(nn.Linear(3, 3), pnode.NeuralODE(VectorField()))
    y0 = torch.randn(4, 3)
    variants = model, torch.compile(model, backend="aot_eager")
    assert_same(
        *(
            torch.autograd.grad(variant(y0).square().sum(), list(model.parameters()))
            for variant in variants
        )
    )
