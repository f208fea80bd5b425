"""End-to-end runs of the example scripts, the benchmark scripts and the docs' code blocks."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parent.parent
DOC_PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
SCRIPT_TIMEOUT_SECONDS = 300
PNG_SIGNATURE = b"\x89PNG"


def extract_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def run_script(script, *arguments, cwd):
    """Run a script of the repository in a subprocess, check its exit status, return its stdout."""
    result = subprocess.run(
        [sys.executable, REPOSITORY_ROOT / script, *arguments],
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=SCRIPT_TIMEOUT_SECONDS,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_example(name, *arguments, cwd):
    """Run an example, check that it wrote its plot, and return its stdout."""
    output = run_script(f"examples/{name}.py", *arguments, cwd=cwd)
    assert (cwd / f"output/{name}.png").read_bytes().startswith(PNG_SIGNATURE)
    return output


def parse_number(pattern, output):
    """Return the first group of the first match of `pattern` as a float."""
    match = re.search(pattern, output)
    assert match is not None, output
    return float(match[1])


def parse_learned_and_true_values(output):
    pairs = re.findall(r"learned +(\S+), true (\S+)", output)
    return [(float(learned), float(true)) for learned, true in pairs]


def test_lynx_hare_fits_training_years_with_petsc_options(tmp_path):
    output = run_example("lynx_hare", "--iterations", "300", "-ts_rk_type", "3bs", cwd=tmp_path)
    assert parse_number(r"(\d+)% on the training years", output) < 20


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tolerance"), [("robertson", 0.05), ("rectifier", 0.15)])
def test_implicit_example_recovers_true_constants(name, tolerance, tmp_path):
    pairs = parse_learned_and_true_values(run_example(name, cwd=tmp_path))
    relative_errors = [abs(learned / true - 1) for learned, true in pairs if true != 0]
    assert len(relative_errors) == 3
    assert max(relative_errors) < tolerance


@pytest.mark.slow
def test_burgers_forecasts_unseen_wave(tmp_path):
    output = run_example("burgers", cwd=tmp_path)
    assert parse_number(r"([\d.]+)%", output) < 2


@pytest.mark.slow
def test_mackey_glass_recovers_delay(tmp_path):
    output = run_example("mackey_glass", "--iterations", "100", cwd=tmp_path)
    assert parse_number(r"delay: learned (\S+),", output) == pytest.approx(17, abs=0.5)


@pytest.mark.slow
def test_robot_gains_speed(tmp_path):
    output = run_example("robot", "--iterations", "15", cwd=tmp_path)
    assert parse_number(r" to (\S+)\n", output) > 0.2, output


@pytest.mark.slow
def test_flip_flop_accuracy_exceeds_chance(tmp_path):
    output = run_example("flip_flop", "--iterations", "20", cwd=tmp_path)
    assert parse_number(r"right (\S+)%", output) > 60, output


@pytest.mark.slow
def test_bouncing_ball_recovers_restitution_and_floor(tmp_path):
    pairs = parse_learned_and_true_values(run_example("bouncing_ball", cwd=tmp_path))
    assert [learned for learned, _ in pairs] == pytest.approx([0.8, 0.5], abs=0.01)


@pytest.mark.slow
def test_latent_ode_reconstructs_new_series(tmp_path):
    output = run_example("latent_ode", "--iterations", "300", cwd=tmp_path)
    assert parse_number(r"new series: (\S+)%", output) < 25


@pytest.mark.slow
def test_pharmacokinetics_recovers_population_parameters(tmp_path):
    output = run_example("pharmacokinetics", cwd=tmp_path)
    learned, true = zip(*parse_learned_and_true_values(output), strict=True)
    assert len(learned) == 3
    assert learned == pytest.approx(true, rel=0.1)
    assert parse_number(r"clearance: (\S+)%", output) < 5


@pytest.mark.slow
def test_drift_tracks_changing_parameters(tmp_path):
    output = run_example("drift", "--iterations", "400", cwd=tmp_path)
    assert parse_number(r"half: (\S+)%", output) < 5


@pytest.mark.slow
def test_latent_sde_learns_the_final_distribution(tmp_path):
    output = run_example("latent_sde", cwd=tmp_path)
    assert parse_number(r"true ones: (\S+)", output) < 0.2


@pytest.mark.slow
def test_smartwatch_classifies_exercises_of_unseen_subjects(tmp_path):
    output = run_example("smartwatch", "--iterations", "100", cwd=tmp_path)
    assert parse_number(r"Accuracy: (\S+)%", output) > 65


@pytest.mark.slow
def test_training_step_benchmark_compares_equal_gradients(tmp_path):
    """In six small cases, every pnode variant matches the reference and has a table row."""
    case_pattern = "^MLP 2-|^Flow in 2|2 states|bounces, rk4|^Penalty, MLP 2-50-2, rk4"
    output = run_script(
        "benchmarks/training_step.py",
        *("small", "stiff", "derivatives"),
        *("--only", case_pattern),
        *("--seconds", "0"),
        *("--plot", "plot.png"),
        *("--with", "pnode, compile=True"),
        *("--without", "diffrax", "torchode", "torchdde, dopri5"),
        cwd=tmp_path,
    )
    errors = re.findall(r"^  pnode.* (\de[+-]\d+) ", output, re.MULTILINE)
    assert len(errors) == 12
    assert max(map(float, errors)) < 2e-4
    assert len(re.findall(r"^\| .* \| torch.* \| (?:trace|eager)", output, re.MULTILINE)) == 6
    assert "| All of these |" in output
    assert (tmp_path / "plot.png").exists()


@pytest.mark.slow
def test_growth_benchmark_prints_selected_rows(tmp_path):
    output = run_script("benchmarks/growth.py", "--only", "outputs", "--rounds", "1", cwd=tmp_path)
    assert "| Outputs | 200 |" in output
    assert "Online" in output


@pytest.mark.slow
def test_memory_benchmark_prints_table_and_writes_plot(tmp_path):
    arguments = "--lengths 20 --steps 2 --budgets 64 --plot plot.png"
    output = run_script("benchmarks/memory.py", *arguments.split(), cwd=tmp_path)
    assert "pnode, budget of 64 MiB" in output
    assert (tmp_path / "plot.png").exists()


@pytest.mark.parametrize(
    "page", [page for page in DOC_PAGES if extract_python_blocks(page)], ids=lambda page: page.name
)
def test_docs_code_blocks_run(page, tmp_path, monkeypatch):
    """The blocks of a page run in order in one namespace, and contain their own assertions."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "docs"}
    for block in extract_python_blocks(page):
        exec(compile(block, page.name, "exec"), namespace)
    assert "pnode" in namespace
