"""Each PETSc option takes effect without setup code, or causes a warning or an error."""

import os
import re
from typing import NamedTuple

import pytest
import torch
from reference import VectorField, assert_same, run_script, with_gradients

import pnode
from pnode._petsc.runtime import get_petsc
from pnode._petsc.ts_pool import clear_stepper_pool


class SolveResult(NamedTuple):
    ys: torch.Tensor
    gradients: tuple[torch.Tensor, ...]
    evaluation_count: torch.Tensor


@pytest.fixture
def set_global_option():
    """Set options in PETSc's global database, as the command line does, for one test."""
    database = get_petsc().Options()
    names = []

    def set_option(name, value=None):
        names.append(name)
        database.setValue(name, value)

    yield set_option
    for name in names:
        database.delValue(name)


def run_solve(**settings):
    torch.manual_seed(0)
    f = VectorField()
    solution = pnode.solve(f, torch.randn(3), [0, 0.4, 2], **settings)
    ys, gradients = with_gradients(solution.ys, f.parameters())
    return SolveResult(ys, gradients, torch.tensor(solution.stats.f_evals))


@pytest.mark.parametrize(
    ("options", "settings", "equivalent_settings"),
    [
        ("-ts_rk_type 3bs", {}, {"method": "bosh3"}),
        ("-ts_rk_type tsit5", {"step_size": 0.2}, {"method": "tsit5", "step_size": 0.2}),
        ("-ts_type rk -ts_rk_type 4", {}, {"method": "rk4_classic"}),
        ("-ts_type euler -ts_dt 0.1", {}, {"method": "euler", "step_size": 0.1}),
        ("-ts_adapt_type none -ts_time_step 0.3", {}, {"step_size": 0.3}),
        ("-ts_time_step 0.3", {}, {"first_step": 0.3}),
        ("-ts_adapt_type basic", {"step_size": 0.3}, {"first_step": 0.3}),
        ({"ts_rtol": 1e-3, "-ts_atol": 1e-4}, {"rtol": 1e-9}, {"rtol": 1e-3, "atol": 1e-4}),
        ({"ts_adapt_clip": (0.5, 2)}, {}, {"dfactor": 0.5, "ifactor": 2}),
        ("-ts_adapt_dt_max 0.1 -ts_adapt_safety 0.5", {}, {"max_step": 0.1, "safety": 0.5}),
        ("-ts_adapt_dt_min 0.5", {}, {"min_step": 0.5}),
        ("-ts_adapt_wnormtype infinity", {}, {"norm": lambda error: error.abs().max()}),
    ],
)
def test_option_matches_equivalent_keyword(options, settings, equivalent_settings):
    assert_same(run_solve(petsc_options=options, **settings), run_solve(**equivalent_settings), 0)


def test_dsp_controller_uses_selected_filter():
    options = "-ts_adapt_type dsp -ts_adapt_dsp_filter "
    result = run_solve(petsc_options=options + "H211b")
    assert_same(result, run_solve(petsc_options=options + "H211b"), 0)
    default = run_solve()
    assert_same((result.ys, result.gradients), (default.ys, default.gradients), 1e-5)
    assert not torch.equal(result.ys, run_solve(petsc_options=options + "PI42").ys)


def test_dsp_controller_keeps_history_within_one_solve_only():
    options = "-ts_adapt_type dsp -ts_adapt_dsp_kbeta "
    without_history = run_solve(petsc_options=options + "0.5,0,0")
    for coefficients in ("0.5,-0.1,0", "0.5,0,0.1", "0.5,0,0 -ts_adapt_dsp_alpha 0.2"):
        result = run_solve(petsc_options=options + coefficients)
        assert not torch.equal(result.ys, without_history.ys)
        assert_same(run_solve(petsc_options=options + coefficients), result, 0)


@pytest.mark.parametrize("value", ["unlimited", "-1"])
@pytest.mark.parametrize("settings", [{}, {"step_size": 0.2}])
def test_unlimited_max_steps_overrides_keyword(value, settings):
    result = run_solve(petsc_options=f"-ts_max_steps {value}", max_steps=2, **settings)
    assert_same(result, run_solve(**settings), 0)


def test_unlimited_max_steps_applies_to_unbounded_event_search():
    solution = pnode.solve(
        lambda t, y: 1 + 0 * y,
        torch.zeros(1),
        [0, float("inf")],
        method="euler",
        step_size=1,
        event=lambda t, y: y - 300.5,
        max_steps=300,
        petsc_options="-ts_max_steps -1",
    )
    assert solution.event_t.item() == pytest.approx(300.5)


@pytest.mark.parametrize(
    "name",
    [
        "snes_mf",
        "snes_ksp_ew",
        "snes_view",
        "snes_monitor",
        "ksp_monitor",
        "ts_monitor",
        "ts_view",
        "ts_adjoint_monitor",
        "ts_fd_color",
        "ts_trajectory_revolve_online",
    ],
)
def test_false_value_disables_option(name, set_global_option, capfd):
    settings = {"method": "beuler", "step_size": 0.2}
    expected = run_solve(**settings)
    for value in ("false", 0, False):
        assert_same(run_solve(petsc_options={name: value}, **settings), expected, 0)
    set_global_option(name, "off")
    assert_same(run_solve(petsc_options={name: True}, **settings), expected, 0)
    assert not capfd.readouterr().out


def test_solver_flag_values_are_validated_and_forwarded():
    with pytest.raises(ValueError, match="snes_mf maybe: expected one of"):
        run_solve(method="beuler", petsc_options="-snes_mf maybe")
    options = {"pc_type": "jacobi", "pc_jacobi_misspelled": False}
    with pytest.warns(UserWarning, match="pc_jacobi_misspelled has no effect"):
        run_solve(method="beuler", petsc_options=options)


def test_snes_view_in_petsc_options_prints_each_solve(capfd):
    run_solve(method="beuler", petsc_options="-snes_view")
    assert capfd.readouterr().out.count("SNES Object") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-ts_adapt_dsp_filter H211b", "dsp_filter has no effect without -ts_adapt_type dsp"),
        ("-ts_adapt_type dsp -ts_adapt_reject_safety 0.1", "reject_safety has no effect with"),
        ("-ts_rk_type 4 -ts_rtol 1e-3", "ts_rtol has no effect on fixed steps"),
        ("-ts_adapt_type none -ts_adapt_dt_max 0.1", "dt_max has no effect on fixed steps"),
        ("-ts_monitor_solution_interval 2", "without -ts_monitor_solution"),
        ("-ts_type beuler -snes_mf -snes_fd", "snes_fd overrides"),
        ({"ksp_rtol": 1e-3}, "ksp_rtol has no effect"),
    ],
)
def test_option_without_effect_warns(options, message):
    with pytest.warns(UserWarning, match=message):
        run_solve(petsc_options=options)


def test_global_option_overrides_keywords_under_matching_prefix(set_global_option):
    euler, heun, midpoint = (run_solve(method=name) for name in ("euler", "heun3", "midpoint"))
    set_global_option("ts_rk_type", "1fe")
    set_global_option("encoder_ts_rk_type", "heun3")
    settings = {"method": "rk4", "petsc_options": {"ts_rk_type": "midpoint"}}
    assert_same(run_solve(**settings), euler, 0)
    assert_same(run_solve(**settings, options_prefix="encoder_"), heun, 0)
    assert_same(run_solve(**settings, options_prefix="decoder_"), midpoint, 0)


@pytest.mark.parametrize(
    "option", ["snes_mf", "snes_fd", "snes_mf_operator", "snes_lag_jacobian 3", "snes_ksp_ew"]
)
def test_global_snes_option_does_not_affect_explicit_adjoint(option, set_global_option):
    expected = run_solve()
    set_global_option(*option.split())
    clear_stepper_pool()
    assert_same(run_solve(), expected, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-ts_type bdf", "can differentiate only rk, euler"),
        ("-ts_rk_type 9z", "tableaus are 1fe.*8vr.*tsit5"),
        ("-ts_rk_type", "tableaus are"),
        ("-ts_rk_multirate", "gradient would be wrong"),
        ("-ts_max_time 3", "t sets the interval"),
        ("-ts_exact_final_time stepover", "matchstep"),
        ("-ts_rk_type 4 -ts_adapt_type basic", "needs an error estimate"),
        ("-ts_rtol tight", "-ts_rtol tight"),
        ("-ts_dt -1", "must be positive"),
        ("-ts_montor", "Did you mean 'ts_monitor'.*ts_rk_type"),
        ("-log_view", "command line"),
        ("ts_rtol 1e-3", "a name like -ts_rtol"),
        ("-ts_monitor nonsense:", "PETSc rejected"),
        ("-ts_adapt_type dsp -ts_adapt_dsp_filter nonsense", "PETSc rejected"),
    ],
)
def test_unsupported_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        run_solve(petsc_options=options)


SCRIPT = """
    import argparse, sys, torch, pnode
    assert not any(name.startswith(("petsc4py", "mpi4py")) for name in sys.modules)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--end", type=float)
    end_time = parser.parse_known_args()[0].end
    y0 = torch.ones(2, requires_grad=True)
    solution = pnode.solve(lambda t, y: -y, y0, [0, end_time], rtol=1e-4)
    solution.ys.sum().backward()
    print("steps", solution.stats.steps, solution.stats.rejected_steps)
"""


def test_command_line_enables_monitors_and_log(tmp_path):
    options = "-ts_rk_type 3bs -ts_monitor -log_view -ts_view -ts_adapt_monitor -ts_adjoint_monitor"
    process = run_script(tmp_path, SCRIPT, "--end", "-2", *options.split())
    assert (process.returncode, process.stderr) == (0, "")
    output = process.stdout
    step_count, rejected_count = map(int, re.search(r"steps (\d+) (\d+)", output).groups())
    times = [float(t) for t in re.findall(r"^\d+ TS dt \S+ time (\S+)", output, re.MULTILINE)]
    forward_times = times[: step_count + 1]
    assert forward_times == sorted(forward_times, reverse=True)
    assert (forward_times[0], forward_times[-1]) == (0, -2)
    assert len(times) == 2 * step_count + 1
    assert "RK type 3bs" in output
    assert output.count(" accepted t=") == step_count
    # The event counts of -log_view show that PETSc took every step.
    assert re.search(rf"^TSStep +{step_count + rejected_count} ", output, re.MULTILINE)
    assert re.search(rf"^TSAdjointStep +{step_count} ", output, re.MULTILINE)
    assert "WARNING" not in output
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


@pytest.mark.slow
def test_command_line_overrides_environment_variable(tmp_path):
    environment = os.environ | {"PETSC_OPTIONS": "-ts_rk_type 4 -ts_dt 0.5"}
    process = run_script(tmp_path, SCRIPT, "--end", "2", "-ts_time_step", "0.25", env=environment)
    assert process.stdout == "steps 8 0\n", process.stderr


def test_command_line_applies_if_script_initializes_petsc(tmp_path):
    script = re.sub(r"assert not any.*", "from petsc4py import PETSc", SCRIPT)
    (tmp_path / "my options").write_text("-ts_type euler\n-ts_time_step 0.1\n")
    options = "-options_file", "my options", "-ts_time_step", "0.5", "-log_view", "-options_left"
    process = run_script(tmp_path, script, "--end", "2", *options, "-malloc_dump")
    assert "steps 4 0\n" in process.stdout, process.stderr
    assert "no unused options" in process.stdout
    assert re.search(r"^TSStep +4 ", process.stdout, re.MULTILINE)
    assert re.search("-malloc_dump has no effect.*PETSC_OPTIONS", process.stderr)
