"""The examples that reproduce the PNODE paper's experiments, and their data loaders."""

import re
import sys
from functools import partial

import adjoint_gap
import densities
import ffjord
import images
import numpy as np
import parallel
import pytest
import spiral
import squeezenext
import torch
from flow import Flow
from gradients import ODEINT_BY_GRADIENT
from paper_data import write_cifar10, write_fashion_mnist, write_tables
from reference import assert_same
from test_examples import PNG_SIGNATURE, run_example

NUMBER_PATTERN = r"(-?\d+\.\d+(?:e[-+]\d+)?|inf)"
FILE_LOADERS = [
    *images.LOADERS.values(),
    densities.load_power,
    densities.load_miniboone,
    densities.load_bsds300,
]


@pytest.fixture
def run_main(tmp_path, monkeypatch, capsys):
    """A function that runs an example's `main`, checks its plot, and returns its stdout.

    It runs in this process, because importing torch in a subprocess takes longer than most runs.
    """

    def run_main(example, arguments=""):
        torch.set_default_dtype(torch.float32)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [example.__file__, *arguments.split()])
        example.main()
        assert (tmp_path / f"output/{example.__name__}.png").read_bytes().startswith(PNG_SIGNATURE)
        return capsys.readouterr().out

    return run_main


def parse_numbers_after(prefix, output):
    """Return every number in `output` that directly follows `prefix`."""
    return np.array(re.findall(prefix + NUMBER_PATTERN, output), dtype=float)


def make_small_flow(gradient="pnode"):
    torch.manual_seed(0)
    odeint = partial(ODEINT_BY_GRADIENT[gradient], method="rk4", options={"step_size": 0.25})
    return Flow([2, 16, 2], "tanh", block_count=2, odeint=odeint)


@pytest.mark.slow
def test_adjoint_gap_matches_proposition_and_vanishes_for_pnode(run_main):
    """The continuous adjoint's gap has order 2 for one Euler step, 1 for Euler and 4 for RK4."""
    output = run_main(adjoint_gap, "--halvings 5")
    gaps = parse_numbers_after("continuous ", output).reshape(3, 6)
    convergence_orders = np.log2(gaps[:, -2] / gaps[:, -1])
    assert convergence_orders == pytest.approx([2, 1, 4], abs=0.15)
    assert gaps[0, -1] == pytest.approx(parse_numbers_after("proposition ", output)[-1], rel=0.05)
    assert parse_numbers_after("pnode ", output).max() < 1e-14


@pytest.mark.slow
def test_spiral_fits_better_with_crank_nicolson_than_midpoint(run_main):
    output = run_main(spiral, "--seed 1 --runs 1 --iterations 150")
    midpoint_loss, cn_loss = parse_numbers_after("training loss ", output)
    assert cn_loss < 0.02
    assert 3 * cn_loss < midpoint_loss
    # Only the explicit method has failed test solves.
    assert re.search(r"^cn, seed 1: .* 0 of 8 tests", output, re.MULTILINE)
    assert re.search(r"^midpoint, seed 1: .* [1-8] of 8 tests", output, re.MULTILINE)


@pytest.mark.slow
def test_squeezenext_training_loss_matches_backpropagation(run_main, tmp_path):
    write_fashion_mnist(tmp_path / "fashion")
    sizes = "--iterations 12 --runs 1 --batch 32 --width 8"
    output = run_main(squeezenext, f"--data-directory fashion --methods euler {sizes}")
    pnode_loss, backprop_loss, continuous_loss = parse_numbers_after("training loss ", output)
    assert pnode_loss == pytest.approx(backprop_loss, abs=1e-3)
    assert continuous_loss != backprop_loss
    assert parse_numbers_after("fresh statistics ", output)[0] > 0.9


@pytest.mark.slow
def test_squeezenext_paper_preset_trains_on_cifar(run_main, tmp_path):
    write_cifar10(tmp_path / "data/cifar-10-batches-py", binary=False)
    case = "--methods rk4 --gradients pnode backprop"
    output = run_main(squeezenext, f"--preset paper {case} --iterations 1 --runs 1 --batch 4")
    pnode_loss, backprop_loss = parse_numbers_after("training loss ", output)
    assert pnode_loss == pytest.approx(backprop_loss, abs=1e-3)
    assert 1 < pnode_loss < 4


def test_squeezenext_rk4_gradients_and_running_statistics_match_backpropagation():
    def compute_gradient_and_buffers(gradient_name):
        torch.manual_seed(0)
        odeint = ODEINT_BY_GRADIENT[gradient_name]
        model = squeezenext.build_network(1, width=4, stride=2, odeint=odeint, method="rk4")
        model(torch.randn(8, 1, 28, 28)).square().sum().backward()
        gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        return gradient, list(model.buffers())

    expected_gradient, expected_buffers = compute_gradient_and_buffers("backprop")
    for gradient_name in ("pnode", "pnode-states"):
        gradient, buffers = compute_gradient_and_buffers(gradient_name)
        assert (gradient - expected_gradient).norm() < 1e-9 * expected_gradient.norm()
        torch.testing.assert_close(buffers, expected_buffers)
    continuous_gradient, _ = compute_gradient_and_buffers("continuous")
    assert (continuous_gradient - expected_gradient).norm() > 0.1 * expected_gradient.norm()


def test_augmentation_translates_and_mirrors_all_channels_together():
    """Each image has one nonzero pixel, which must reach every allowed position and no other."""
    originals = torch.zeros(400, 3, 8, 10, dtype=torch.uint8)
    originals[:, :, 3, 2] = torch.tensor([1, 2, 3], dtype=torch.uint8)
    augmented = squeezenext.augment_images(originals, max_shift=1)
    assert torch.equal(augmented.sum((2, 3)), originals.sum((2, 3)))
    positions = {(row, column) for _, row, column in augmented.sum(1).nonzero().tolist()}
    assert positions == {(row, column) for row in (2, 3, 4) for column in (1, 2, 3, 6, 7, 8)}


def test_flow_density_matches_change_of_variables_and_hutchinson_mean():
    flow = make_small_flow()
    z = torch.randn(1, 2)
    x = flow.map_to_data(z)
    jacobian = (flow.map_to_data(z + 1e-6 * torch.eye(2)) - x) / 1e-6
    expected = torch.distributions.Normal(0, 1).log_prob(z).sum() - jacobian.det().log()
    assert flow(x).item() == pytest.approx(expected.item(), abs=1e-4)

    # Up to sign, these are all Rademacher vectors in 2-D, so the mean estimate is exact.
    estimates = flow(x.repeat(2, 1), torch.tensor([[1.0, 1], [1, -1]]))
    assert estimates.mean().item() == pytest.approx(flow(x).item())
    assert estimates.std() > 1e-3


@pytest.mark.parametrize(
    ("gradient", "tolerance"), [("pnode", 1e-10), ("pnode-states", 1e-10), ("continuous", 1e-3)]
)
def test_flow_gradients_match_backpropagation(gradient, tolerance):
    flow = make_small_flow(gradient)
    reference_flow = make_small_flow("backprop")
    x = torch.randn(5, 2)
    noise = ffjord.sample_rademacher_like(x)

    def compute_gradients(flow):
        return torch.autograd.grad(flow(x, noise).sum(), list(flow.parameters()))

    assert_same(compute_gradients(flow), compute_gradients(reference_flow), tolerance)


@pytest.mark.slow
def test_ffjord_learns_cancer_table_with_petsc_options(tmp_path):
    arguments = ["--preset", "cancer", "--iterations", "100", "-ts_rk_type", "4", "-ts_dt", "0.5"]
    output = run_example("ffjord", *arguments, cwd=tmp_path)
    assert parse_numbers_after("per iteration: ", output) == [8]  # Two steps of four stages.
    assert parse_numbers_after("flow ", output) < 40  # The untrained flow's loss is over 50.


@pytest.mark.slow
def test_ffjord_fits_ring_better_than_gaussian(run_main):
    output = run_main(ffjord, "--iterations 100 --batch 250 --tolerance 1e-2")
    assert parse_numbers_after("flow ", output) < parse_numbers_after("Gaussian ", output) - 0.1


@pytest.mark.parametrize(
    ("preset", "block_count", "extra_arguments"),
    [
        pytest.param("power", 5, "", id="power", marks=pytest.mark.slow),
        pytest.param("miniboone", 1, "", id="miniboone"),
        # The exact trace takes 63 VJPs per evaluation, so this network is made narrower.
        pytest.param("bsds300", 2, "--widen 1", id="bsds300"),
    ],
)
def test_ffjord_paper_preset_gives_finite_loss(
    preset, block_count, extra_arguments, run_main, tmp_path
):
    write_tables(tmp_path / "data")
    sizes = "--iterations 1 --batch 20 --tolerance 0.1"
    output = run_main(ffjord, f"--preset {preset} {sizes} {extra_arguments}")
    assert parse_numbers_after("per iteration: ", output) >= 7 * block_count
    assert np.isfinite(parse_numbers_after("flow ", output)).tolist() == [True]


@pytest.mark.parametrize("data_directory", [".", "a/b"])
@pytest.mark.parametrize(
    ("write", "load"),
    [
        pytest.param(partial(write_cifar10, binary=False), images.load_cifar10, id="cifar-pickle"),
        pytest.param(partial(write_cifar10, binary=True), images.load_cifar10, id="cifar-binary"),
        pytest.param(
            partial(write_fashion_mnist, compressed=False), images.load_fashion_mnist, id="idx"
        ),
        pytest.param(
            partial(write_fashion_mnist, compressed=True), images.load_fashion_mnist, id="idx-gzip"
        ),
    ],
)
def test_image_loader_reads_files_in_or_below_directory(write, load, data_directory, tmp_path):
    expected_subsets = write(tmp_path / "a/b")
    actual_subsets = load(tmp_path / data_directory)
    for expected, actual in zip(expected_subsets, actual_subsets, strict=True):
        assert all(map(np.array_equal, expected, actual, strict=True))


def test_miniboone_loader_splits_and_standardizes(tmp_path):
    table = write_tables(tmp_path / "data")["miniboone"]
    train, validation, test = densities.load_miniboone(tmp_path / "data/miniboone")
    assert len(train) == 81
    assert len(validation) == 9
    development = table[:90]
    assert np.allclose(test * development.std(0) + development.mean(0), table[90:])


def test_power_loader_selects_columns_adds_noise_and_shuffles(tmp_path):
    write_tables(tmp_path / "data")
    rows = np.concatenate(densities.load_power(tmp_path))
    assert np.allclose(np.corrcoef(rows.T)[0], [1, -1, 1, -1, 1, -1], atol=0.01)
    # The noise makes all values distinct, except in the last column, which gets none.
    assert [len(set(column)) == 100 for column in rows.T] == [True] * 5 + [False]
    assert np.diff(rows[:, 0]).min() < -1  # In the file, this column increases.


def test_bsds300_loader_returns_stored_subsets(tmp_path):
    tables = write_tables(tmp_path / "data")
    expected = [tables[name] for name in ("train", "validation", "test")]
    assert all(map(np.array_equal, expected, densities.load_bsds300(tmp_path), strict=True))


@pytest.mark.parametrize("load", FILE_LOADERS)
def test_loader_gives_download_url_for_missing_or_truncated_files(load, tmp_path):
    with pytest.raises(SystemExit, match=r"absent is not a directory\. .*https://"):
        load(tmp_path / "absent")
    with pytest.raises(SystemExit, match=r"contains no .*https://"):
        load(tmp_path)

    write_cifar10(tmp_path / "cifar", binary=False)
    write_fashion_mnist(tmp_path / "fashion")
    write_tables(tmp_path / "data")
    for path in tmp_path.rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(SystemExit, match=r"Cannot read .*https://"):
        load(tmp_path)


def test_table_loader_rejects_wrong_column_count(tmp_path):
    write_tables(tmp_path)
    with pytest.raises(SystemExit, match=r"8 columns, not shape \(100, 43\)"):
        densities.load_power(tmp_path / "miniboone")


def test_image_loader_rejects_ambiguous_directory(tmp_path):
    write_fashion_mnist(tmp_path / "MNIST/raw")
    write_fashion_mnist(tmp_path / "FashionMNIST/raw")
    with pytest.raises(SystemExit, match="contains both"):
        images.load_fashion_mnist(tmp_path)


@pytest.mark.parametrize("flag", ["--data-directory", "--folder"])
def test_data_directory_flag_and_its_alias_override_preset(flag, run_main):
    with pytest.raises(SystemExit, match="absent is not a directory"):
        run_main(squeezenext, f"--preset paper {flag} absent")


def test_batch_larger_than_data_set_is_rejected():
    with pytest.raises(SystemExit, match=r"--batch must be from 1 .* to 10 "):
        next(parallel.iterate_batch_indices(row_count=10, batch_size=11))


def test_nonpositive_option_is_rejected(run_main, capsys):
    with pytest.raises(SystemExit):
        run_main(spiral, "--runs 0")
    assert "--runs must be positive" in capsys.readouterr().err
