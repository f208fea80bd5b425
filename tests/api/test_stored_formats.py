"""Files from earlier releases load, and new pickles contain only public names."""

import copy
import io
import pickle
import pickletools
import shutil
import sys
from pathlib import Path

import format_1_models as models
import pytest
import torch
from reference import assert_same, run_script

import pnode
from pnode._core.results import FailureReason

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "data" / "format_1"
PUBLIC_NAMES = {
    (module.__name__, name) for module in (pnode, pnode.distributed) for name in module.__all__
}
FORMAT_1_RESULTS = torch.load(FORMAT_1_DIRECTORY / "results.pt")
LAYER_NAMES = list(FORMAT_1_RESULTS["layers"])
SENSITIVITY_NAMES = list(FORMAT_1_RESULTS["sensitivities"])


def load_format_1(filename="objects.pkl"):
    path = FORMAT_1_DIRECTORY / filename
    if path.suffix == ".pt":
        return torch.load(path, weights_only=False)
    return pickle.loads(path.read_bytes())


def copy_by_pickling(value):
    return pickle.loads(pickle.dumps(value))


def find_pnode_globals(data):
    """Return the `(module, name)` of each global from pnode in a pickle of protocol 2."""
    names = {
        tuple(argument.split(" "))
        for opcode, argument, _ in pickletools.genops(data)
        if opcode.name == "GLOBAL"
    }
    return {(module, name) for module, name in names if module.partition(".")[0] == "pnode"}


@pytest.mark.parametrize("filename", ["objects.pkl", "objects.pt"])
@pytest.mark.parametrize("name", LAYER_NAMES)
def test_format_1_layer_reproduces_outputs_and_gradients(name, filename):
    layer = load_format_1(filename)["layers"][name]
    assert layer.stats.steps > 0
    assert_same(models.evaluate_layer(layer), FORMAT_1_RESULTS["layers"][name])


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_format_1_state_dict_reproduces_outputs_and_gradients(name):
    layer = models.make_layers()[name]
    layer.load_state_dict(torch.load(FORMAT_1_DIRECTORY / "state_dicts.pt")[name])
    assert_same(models.evaluate_layer(layer), FORMAT_1_RESULTS["layers"][name])


@pytest.mark.parametrize("name", SENSITIVITY_NAMES)
def test_format_1_online_sensitivity_continues(name):
    sensitivity = load_format_1()["sensitivities"][name]
    assert_same(models.evaluate_sensitivity(sensitivity), FORMAT_1_RESULTS["sensitivities"][name])


@pytest.mark.parametrize("filename", ["objects.pkl", "objects.pt"])
def test_format_1_values_equal_new_ones(filename):
    values = load_format_1(filename)["values"]
    assert models.describe_value(values) == models.describe_value(models.make_values())


def test_format_1_loads_before_pnode_is_imported(tmp_path):
    """The pickle names a module of format 1 whose parent package does not exist either."""
    source = r"""
        import pickle
        cls = pickle.loads(b"cpnode._checkpoints.spec\nCheckpoints\n.")
        objects = pickle.load(open("objects.pkl", "rb"))
        print(cls.__module__, type(objects["values"]["checkpoints"]) is cls)
    """
    shutil.copy(FORMAT_1_DIRECTORY / "objects.pkl", tmp_path)
    shutil.copy(models.__file__, tmp_path)
    process = run_script(tmp_path, source)
    assert process.stdout == "pnode True\n", process.stderr


def test_safe_globals_accepts_the_names_of_format_1():
    stored_names = [(pnode.Stats, "pnode._results.Stats"), models.Field]
    path = FORMAT_1_DIRECTORY / "objects.pt"
    unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals(stored_names):
        remaining_names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    assert set(unsafe_names) - set(remaining_names) == {
        "pnode._results.Stats",
        "format_1_models.Field",
    }


@pytest.mark.parametrize("source", ["new", "format_1"])
def test_new_pickles_contain_only_public_names(source):
    if source == "new":
        layers = models.make_layers()
        models.evaluate_layer(layers["dde"])
        models.evaluate_layer(layers["cubic"])
        objects = [layers, models.make_sensitivities(), models.make_values()]
    else:
        objects = load_format_1()
    error = pnode.SolverError("The solve failed.", reason=FailureReason.NEWTON)
    public_objects = [getattr(sys.modules[module], name) for module, name in PUBLIC_NAMES]
    data = pickle.dumps([objects, error, list(filter(callable, public_objects))], protocol=2)
    assert find_pnode_globals(data) == PUBLIC_NAMES - {("pnode", "distributed")}


@pytest.mark.parametrize("make_copy", [copy_by_pickling, copy.deepcopy])
def test_copies_of_format_1_objects_reproduce_results(make_copy):
    objects = make_copy(load_format_1())
    for name in ("dde", "listed_ddae", "hold"):
        assert_same(
            models.evaluate_layer(objects["layers"][name]), FORMAT_1_RESULTS["layers"][name]
        )
    for name in ("nested", "new_dde"):
        actual = models.evaluate_sensitivity(objects["sensitivities"][name])
        assert_same(actual, FORMAT_1_RESULTS["sensitivities"][name])
    assert models.describe_value(objects["values"]) == models.describe_value(models.make_values())


def test_listed_delays_that_are_referenced_twice_share_their_parameters():
    equation = models.make_layers()["dde"].equation
    loaded_equation, loaded_delays = copy_by_pickling((equation, equation.delays))
    assert loaded_delays()[0] is loaded_equation.delays()[0]
    assert list(loaded_equation.state_dict()) == list(equation.state_dict())


def test_solver_error_keeps_its_reason_and_notes():
    error = pnode.SolverError("The solve failed.", 0.5, reason=FailureReason.KRYLOV)
    error.add_note("A note.")
    assert vars(copy_by_pickling(error)) == vars(error)


def test_signal_that_was_modified_before_saving_uses_its_new_times():
    """The version counter of the loaded times can equal the one stored with stale tables."""
    for modification_count in range(3):
        times = torch.tensor([0.0, 1.0])
        for _ in range(modification_count):
            times.add_(0)
        signal = pnode.Signal(times, [0.0, 1.0])
        times.mul_(2)
        file = io.BytesIO()
        torch.save(signal, file)
        file.seek(0)
        assert torch.load(file, weights_only=False)(1.0) == 0.5
        assert copy_by_pickling(signal)(1.0) == 0.5


def test_pickling_an_advanced_delay_sensitivity_raises():
    sensitivity = models.make_sensitivities()["new_dde"]
    sensitivity.advance(0.25)
    with pytest.raises(TypeError, match="delay equation cannot be pickled"):
        pickle.dumps(sensitivity)
