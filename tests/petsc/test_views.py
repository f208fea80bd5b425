"""The views, `-help` and the options for trajectory files describe and affect the actual solve."""

import re

import numpy as np
import pytest
import torch
from reference import VectorField, assert_same, integrate, run_script, with_gradients
from torch.autograd import forward_ad

import pnode
from pnode._petsc import options as ts_options
from pnode._petsc.option_help import OPTION_HELP
from pnode._petsc.runtime import get_petsc


def decay(t, y):
    return -y


def read_binary_vec(path):
    petsc = get_petsc()
    viewer = petsc.Viewer().createBinary(str(path), "r", comm=petsc.COMM_SELF)
    values = torch.tensor(petsc.Vec().create(petsc.COMM_SELF).load(viewer).array_r)
    viewer.destroy()
    return values


@pytest.mark.parametrize(
    ("equation", "settings", "expected_lines"),
    [
        (
            decay,
            {"method": "tsit5", "rtol": 1e-5, "atol": 1e-8, "safety": 0.7, "first_step": 2},
            [
                "RK type tsit5",
                "using relative error tolerance of 1e-05, using absolute error tolerance of 1e-08",
                "type: basic",
                "safety factor 0.7",
            ],
        ),
        (
            decay,
            {"method": "stiff", "rtol": 1e-2, "atol": torch.full((2,), 1e-4)},
            [
                "type: arkimex",
                "ARKIMEX type 4",
                "Fully implicit: yes",
                "using relative error tolerance of 0.01, using vector of absolute error tolerances",
            ],
        ),
        (
            pnode.IMEX(decay, decay),
            {"method": "imex2", "step_size": 0.8},
            ["Fully implicit: no", "type: none", "smallest time step=0.4, largest time step=0.8"],
        ),
        (
            decay,
            {"method": "cn", "step_size": 1},
            ["type: theta", "Theta=0.5", "Endpoint: yes", "Order: 2"],
        ),
        (decay, {"method": "trbdf2"}, ["type: dirk", "DIRK type trbdf2"]),
    ],
)
def test_view_shows_method_tolerances_and_counts(equation, settings, expected_lines, capfd):
    solution = pnode.solve(equation, torch.ones(2), [3, 1], petsc_options="-ts_view", **settings)
    stats = solution.stats
    lines = [line.strip() for line in capfd.readouterr().out.splitlines()]
    expected_lines = [
        *expected_lines,
        "TS Object: 1 MPI process",
        "time interval=[3, 1]",
        f"total number of steps={stats.steps}",
        f"total number of rejected steps={stats.rejected_steps}",
        f"total number of RHS function evaluations={stats.f_evals}",
    ]
    if stats.newton_iterations:
        expected_lines.append(
            f"total number of nonlinear solver iterations={stats.newton_iterations}"
        )
    assert [line for line in expected_lines if lines.count(line) != 1] == []


def test_view_of_batched_solve_shows_no_unit_times(capfd):
    solution = pnode.solve(decay, torch.ones(2, 1), [0, 3], batched=True, petsc_options="-ts_view")
    output = capfd.readouterr().out
    assert "each sample has its own time steps" in output
    assert f"total number of steps={solution.stats.steps}\n" in output
    assert "time step=" not in output


def test_view_appends_to_file_under_prefix(tmp_path):
    path = tmp_path / "view.txt"
    options = f"-ts_view ascii:{path}::append -ts_adapt_type dsp -ts_adapt_dsp_filter PI42"
    for _ in range(2):
        pnode.solve(decay, torch.ones(2), [0, 1], petsc_options=options, options_prefix="a_")
    assert path.read_text().count("TS Object: (a_) 1 MPI process") == 2
    assert "-ts_adapt_dsp_filter PI42" in path.read_text()


@pytest.mark.parametrize("option", ["-ts_view binary:view.bin", "-ts_view_solution nonsense:"])
def test_invalid_viewer_raises(option, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=f"PETSc rejected {option}"):
        pnode.solve(decay, torch.ones(2), [0, 1], petsc_options=option)


def test_views_write_final_state_and_refined_gradient(tmp_path):
    options = {
        "ts_view_solution": f"binary:{tmp_path}/state.bin",
        "ts_adjoint_view_solution": f"binary:{tmp_path}/gradient.bin",
    }
    y0 = [torch.zeros(2, requires_grad=True), torch.zeros(1, requires_grad=True)]
    solution = pnode.solve(
        lambda t, y: [-3 * y[0], torch.ones(1)], y0, [0, 3], petsc_options=options
    )
    solution.ys[0][-1].sum().backward()
    assert solution.stats.refined_steps > 0
    final_state = torch.cat([outputs[-1] for outputs in solution.ys])
    assert_same(read_binary_vec(tmp_path / "state.bin"), final_state, 0)
    assert_same(read_binary_vec(tmp_path / "gradient.bin"), torch.cat([y.grad for y in y0]), 0)


def test_solution_view_omits_tangents(capfd):
    with forward_ad.dual_level(), torch.no_grad():
        y0 = forward_ad.make_dual(torch.tensor([2.0, 4.0]), torch.ones(2))
        pnode.solve(decay, y0, [0, 0.25], method="euler", petsc_options="-ts_view_solution")
    assert capfd.readouterr().out.split("type: seq")[1].split() == ["1.5", "3."]


def assert_matches_backpropagation(step_count, options):
    f = VectorField()
    y0 = torch.randn(3, requires_grad=True)
    t = np.linspace(0, 1, step_count + 1).tolist()
    solution = pnode.solve(f, y0, t, method="rk4", petsc_options=options)
    inputs = [y0, *f.parameters()]
    expected = integrate(f, y0, torch.tensor(t))
    assert_same(with_gradients(solution.ys, inputs), with_gradients(expected, inputs))
    return solution.stats


@pytest.mark.parametrize("solution_only", [0, 1])
@pytest.mark.parametrize(("step_count", "stride"), [(1, 2), (2, 2), (5, 2), (6, 3), (7, 3), (8, 3)])
def test_stride_without_stack_gives_exact_gradient(step_count, stride, solution_only):
    options = f"-ts_trajectory_stride {stride} -ts_trajectory_solution_only {solution_only}"
    stats = assert_matches_backpropagation(step_count, options + " -ts_trajectory_save_stack 0")
    assert stats.checkpointing == "PETSc stride"


@pytest.mark.parametrize(("save_stack", "stem"), [(True, "TS-STACK"), (False, "TS-CPS")])
def test_save_stack_selects_files_that_are_kept(save_stack, stem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {
        "ts_trajectory_stride": 3,
        "ts_trajectory_save_stack": save_stack,
        "ts_trajectory_keep_files": True,
    }
    assert_matches_backpropagation(9, options)
    names = sorted(path.name for path in tmp_path.glob("TS-data-*/*.bin"))
    assert names == [f"{stem}000001.bin", f"{stem}000002.bin"]


def test_kept_files_follow_template_and_hold_states(tmp_path):
    options = f"-ts_trajectory_dirname {tmp_path}/new -ts_trajectory_file_template Test-%03d.cp"
    assert_matches_backpropagation(2, options)
    assert list(tmp_path.glob("new/*")) == []
    y0 = torch.ones(2, requires_grad=True)
    options += " -ts_trajectory_keep_files"
    for _ in range(2):
        ys = pnode.solve(decay, y0, [0, 1, 2], method="rk4", petsc_options=options).ys
        ys.sum().backward()
    first_directory, _ = tmp_path.glob("new/*")
    states = [read_binary_vec(first_directory / f"Test-{index:03d}.cp") for index in range(3)]
    assert_same(torch.stack(states), ys, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-ts_trajectory_type memory -ts_trajectory_save_stack 0", "without -ts_trajectory_stride"),
        ("-ts_trajectory_type memory -ts_trajectory_keep_files", "nothing goes to disk"),
        ("-ts_trajectory_type memory -ts_trajectory_file_template a%d", "with the type memory"),
        ("-ts_trajectory_max_cps_disk 1 -ts_trajectory_keep_files", "cannot use a TSTrajectory"),
        ("-ts_trajectory_use_dram", "use_dram has no effect"),
    ],
)
def test_trajectory_option_without_effect_warns(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(pnode.SolverWarning, match=message):
        assert_matches_backpropagation(2, options)


@pytest.mark.parametrize("template", ["state.bin", "%s.bin", "%d-%d.bin", "a/%d.bin", "%d.gz"])
def test_invalid_file_template_raises(template):
    with pytest.raises(ValueError, match="one integer field"):
        assert_matches_backpropagation(1, {"ts_trajectory_file_template": template})


def test_help_table_has_exactly_the_supported_ts_options():
    names = {usage.split()[0] for section in OPTION_HELP.values() for usage in section}
    supported_names = {*ts_options._PARSERS, *ts_options._ALIASES, *ts_options._FORWARDED_OPTIONS}
    assert {name for name in names if name.startswith("ts_")} == supported_names


@pytest.mark.slow
@pytest.mark.parametrize("imports_petsc", [False, True])
def test_help_lists_no_rejected_option(imports_petsc, tmp_path):
    script = f"""
        import torch, pnode
        {"from petsc4py import PETSc" if imports_petsc else ""}
        y0 = torch.ones(2, requires_grad=True)
        for options in "", "-ts_type arkimex -pc_type lu -ts_view", "-ts_save_trajectory":
            pnode.solve(lambda t, y: -y, y0, [0, 1], petsc_options=options).ys.sum().backward()
    """
    process = run_script(tmp_path, script, "-help")
    assert (process.returncode, process.stderr) == (0, "")
    printed_names = re.findall(r"^ +-((?:ts|snes|ksp|pc)_\w+)", process.stdout, re.MULTILINE)
    assert printed_names == [usage.split()[0] for x in OPTION_HELP.values() for usage in x]
