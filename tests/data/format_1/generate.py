"""Write the files in this directory with the release that defines format 1, commit f9f832f.

The files stand for what users have stored, so never write them with a later version. From the
root of the repository:

    release=$(mktemp -d)
    git archive f9f832f pnode | tar -x -C "$release"
    PYTHONPATH="$release:tests/support" python tests/data/format_1/generate.py

`objects.pkl` and `objects.pt` contain the same objects, from `pickle.dump` and from `torch.save`.
`state_dicts.pt` contains the `state_dict` of each layer. `results.pt` contains the outputs and
gradients that the release computed.
"""

import pickle
from pathlib import Path

import format_1_models as models
import torch

import pnode

OUTPUT_DIRECTORY = Path(__file__).parent


def main():
    if pnode.NeuralODE.__module__ != "pnode._neural_ode":
        raise SystemExit(f"{pnode.__file__} is not from commit f9f832f. Set PYTHONPATH.")
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(1)

    layers = models.make_layers()
    # The layers are stored after a solve, as they would be after training.
    results = {"layers": {name: models.evaluate_layer(layer) for name, layer in layers.items()}}
    sensitivities = models.make_sensitivities()
    objects = {"layers": layers, "sensitivities": sensitivities, "values": models.make_values()}
    (OUTPUT_DIRECTORY / "objects.pkl").write_bytes(pickle.dumps(objects))
    torch.save(objects, OUTPUT_DIRECTORY / "objects.pt")
    state_dicts = {name: layer.state_dict() for name, layer in layers.items()}
    torch.save(state_dicts, OUTPUT_DIRECTORY / "state_dicts.pt")

    results["sensitivities"] = {
        name: models.evaluate_sensitivity(sensitivity)
        for name, sensitivity in sensitivities.items()
    }
    torch.save(results, OUTPUT_DIRECTORY / "results.pt")


if __name__ == "__main__":
    main()
