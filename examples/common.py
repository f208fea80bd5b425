"""Code that all examples share: command-line parsing, an L-BFGS loop, and saving a figure."""

import argparse
from pathlib import Path

import torch
from tqdm import tqdm

# Additional spellings of command-line flags, by option name.
FLAG_ALIASES = {"data_directory": ["--folder"]}


def initialize_example(docstring, example_name, presets=None, choices=None, **defaults):
    """Parse the command line, seed torch, and limit it to one thread.

    The example's flags start with two dashes. PETSc's options start with one, and are ignored here
    because pnode reads them from `sys.argv`.

    Args:
        docstring: The example's module docstring. Its first line is the `--help` description.
        example_name: The stem of the default `--plot` file.
        presets: Maps each value of `--preset` to the defaults that it overrides. The first preset
            is the default.
        choices: Maps an option name to its valid values.
        **defaults: Each keyword defines a flag with that default and its type. `--seed` and
            `--plot` are always defined. A numeric option with a positive default must be positive.

    Returns:
        The parsed `argparse.Namespace`.
    """
    parser = argparse.ArgumentParser(description=docstring.splitlines()[0], allow_abbrev=False)
    common_defaults = {"seed": 0, "plot": Path(f"output/{example_name}.png")}
    for option, default in (common_defaults | defaults).items():
        add_option(parser, option, default, (choices or {}).get(option))
    if presets:
        parser.add_argument("--preset", choices=presets, default=next(iter(presets)))
        preset_name = parser.parse_known_args()[0].preset
        parser.set_defaults(**presets[preset_name])

    arguments, unparsed_arguments = parser.parse_known_args()
    for argument in unparsed_arguments:
        if argument.startswith("--"):
            parser.error(f"unknown option {argument}")
    for option, default in defaults.items():
        must_be_positive = isinstance(default, int | float) and default > 0
        if must_be_positive and getattr(arguments, option) <= 0:
            parser.error(f"{format_flag(option)} must be positive")

    torch.manual_seed(arguments.seed)
    torch.set_num_threads(1)  # Small models gain nothing from threads, and large ones use ranks.
    return arguments


def format_flag(option):
    return "--" + option.replace("_", "-")


def add_option(parser, option, default, valid_values):
    """Add a flag with the type of `default`. If that is a list, the flag takes several values."""
    flags = [format_flag(option), *FLAG_ALIASES.get(option, [])]
    if isinstance(default, list):
        value_type = type(default[0])
        nargs = "+"
    else:
        value_type = type(default)
        nargs = None
    parser.add_argument(*flags, type=value_type, nargs=nargs, choices=valid_values, default=default)


def minimize_with_lbfgs(compute_loss, parameters, max_evaluations, *, shows_progress=True):
    """Minimize `compute_loss()` over `parameters`, with about `max_evaluations` calls of it.

    The strong Wolfe line search relies on the exact gradient of the loss that it evaluates, which
    the discrete adjoint provides.
    """
    optimizer = torch.optim.LBFGS(
        parameters,
        max_iter=max_evaluations,
        max_eval=max_evaluations,
        line_search_fn="strong_wolfe",
    )
    with tqdm(total=max_evaluations, desc="Training", disable=not shows_progress) as progress:

        def compute_loss_and_gradients():
            optimizer.zero_grad()
            loss = compute_loss()
            loss.backward()
            progress.set_postfix(loss=f"{loss.item():.3g}", refresh=False)
            progress.update()
            return loss

        optimizer.step(compute_loss_and_gradients)


def save_figure(figure, path):
    """Write `figure` to `path`, creating its directory if needed, and print the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")
