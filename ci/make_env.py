"""Create the environment that environment.yml describes, without a conda installation.

Usage: python ci/make_env.py environment.yml OUTPUT_DIRECTORY

Requires py-rattler and PyYAML.
"""

import asyncio
import subprocess
import sys
from pathlib import Path

import rattler
import yaml


async def install_conda_packages(channels: list[str], specs: list[str], prefix: Path) -> None:
    """Resolve `specs` against `channels`, and install the packages into `prefix`."""
    records = await rattler.solve(
        channels,
        [rattler.MatchSpec(spec) for spec in specs],  # MatchSpec parses leniently, as conda does.
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, target_prefix=prefix, show_progress=sys.stderr.isatty())


def install_pip_packages(specs: list[str], prefix: Path) -> None:
    """Install `specs` with the pip of the environment at `prefix`."""
    # Without -I, pip would count the packages on PYTHONPATH and in the user's site as installed.
    pip = [prefix / "bin/python", "-I", "-m", "pip"]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *specs], check=True)


def main(environment_file: str, output_directory: str) -> None:
    """Install the conda and pip dependencies of `environment_file` into `output_directory`."""
    environment = yaml.safe_load(Path(environment_file).read_text(encoding="utf-8"))
    conda_specs = []
    pip_specs = []
    for dependency in environment["dependencies"]:
        if isinstance(dependency, str):
            conda_specs.append(dependency)
        elif isinstance(dependency, dict):
            pip_specs.extend(dependency["pip"])
    prefix = Path(output_directory).resolve()

    print(f"Installing into {output_directory}; this takes a few minutes, once.", flush=True)
    asyncio.run(install_conda_packages(environment["channels"], conda_specs, prefix))
    install_pip_packages(pip_specs, prefix)


if __name__ == "__main__":
    main(*sys.argv[1:])
