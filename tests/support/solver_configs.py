"""Keywords of `solve` for each way to store a step and to evaluate f."""

import pnode

STATES_ONLY = pnode.Checkpoints(graphs=False)
CHECKPOINT_CONFIGS = {
    "graphs": {},
    "states": {"checkpoints": STATES_ONLY},
    "few-states": {"checkpoints": pnode.Checkpoints(ram=2, disk=1)},
    "stages": {"checkpoints": pnode.Checkpoints(ram=3, stages=True)},
    "petsc": {"options_prefix": "strided_"},  # conftest.py sets the options of this prefix.
}
EAGER_CONFIGS = {name: {**config, "compile": False} for name, config in CHECKPOINT_CONFIGS.items()}
COMPILED_CONFIGS = {
    f"traced-{name}": {**CHECKPOINT_CONFIGS[name], "compile": True}
    for name in ("graphs", "states", "few-states")
}
SOLVER_CONFIGS = EAGER_CONFIGS | COMPILED_CONFIGS
