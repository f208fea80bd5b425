"""Combination of the `checkpoints` argument with PETSc's `-ts_trajectory_*` options.

The options override the argument. They are passed to PETSc's TSTrajectory if it can implement
them, and are always translated to an equivalent pnode schedule too. That schedule serves the
solves that TSTrajectory cannot, and every backward pass after the first.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from checkpoint_schedules import (
    SingleDiskStorageSchedule,
    StorageType,
    TwoLevelCheckpointSchedule,
)

from pnode._checkpointing.checkpoints import Checkpoints
from pnode._core.results import warn_user

_PREFIX = "ts_trajectory_"
_LIMIT_OPTIONS = ("max_cps_ram", "max_cps_disk", "max_units_ram", "max_units_disk")
_MEMORY_TYPE_OPTIONS = (*_LIMIT_OPTIONS, "stride", "memory_type", "revolve_online")
_FILE_OPTIONS = ("keep_files", "file_template")  # Only a TSTrajectory implements them.
_UNUSED_DIRNAME_WARNING = f"-{_PREFIX}dirname has no effect: nothing goes to disk."
_UNSUPPORTED = ""  # In place of a package's name, when no build of PETSc implements the options.


@dataclass(frozen=True)
class CheckpointConfig:
    """The checkpointing of one solve.

    Attributes:
        checkpoints: The limits or the schedule that pnode follows if it does not use TSTrajectory.
        name: The value of `stats.checkpointing` for `checkpoints.schedule`, if not "schedule".
        is_online: Whether the schedule must work without the number of steps.
        is_budget_in_vectors: Whether `checkpoints.memory` counts state vectors instead of bytes.
        monitor: Whether to print each action, for `-ts_trajectory_monitor`.
        petsc_options: The options for TSTrajectory, by name without `-ts_trajectory_`, or None
            if pnode's schedule must be used.
        required_package: The external package of PETSc that the options need, "revolve" or "cams".
            It is None if they need none, and empty if no package implements them.
        file_options: The names of the options that are set and concern TSTrajectory's files.
    """

    checkpoints: Checkpoints
    name: str | None = None
    is_online: bool = False
    is_budget_in_vectors: bool = False
    monitor: bool = False
    petsc_options: Mapping[str, Any] | None = None
    required_package: str | None = None
    file_options: tuple[str, ...] = ()

    def warn_about_file_options(self) -> None:
        """Warn about `file_options`, for a solve that cannot use a TSTrajectory."""
        for name in self.file_options:
            warn_user(f"-{_PREFIX}{name} has no effect: this solve cannot use a TSTrajectory.")

    @property
    def is_default(self) -> bool:
        """Whether every step stores its autograd graphs while memory allows."""
        checkpoints = self.checkpoints
        has_schedule = checkpoints.is_limited or checkpoints.stages or checkpoints.schedule
        return checkpoints.graphs and not has_schedule


_DEFAULT_CONFIG = CheckpointConfig(Checkpoints())


def resolve_checkpoint_config(
    checkpoints: Checkpoints | None,
    options: Mapping[str, Any],
    stage_count: int,
    has_package: Callable[[str], bool],
    *,
    is_adaptive: bool,
) -> CheckpointConfig:
    """Combine the `checkpoints` argument with PETSc's options.

    Args:
        checkpoints: The `checkpoints` argument of `solve`.
        options: The parsed `-ts_*` options.
        is_adaptive: Whether the number of steps is unknown in advance.
        stage_count: The number of vectors in the stage values of one step.
        has_package: Returns whether PETSc was built with an external package.

    Raises:
        ValueError: The options conflict, or allow no checkpoint.
    """
    trajectory_options = {
        name.removeprefix(_PREFIX): value
        for name, value in options.items()
        if name.startswith(_PREFIX)
    }
    monitor = trajectory_options.pop("monitor", False)
    dirname = trajectory_options.pop("dirname", None)
    # With a `checkpoints` argument, -ts_trajectory_dirname alone only changes its directory.
    selects_trajectory = (
        trajectory_options or options.get("ts_save_trajectory") or (dirname and checkpoints is None)
    )
    if not selects_trajectory:
        if checkpoints is None:
            return replace(_DEFAULT_CONFIG, monitor=True) if monitor else _DEFAULT_CONFIG
        if dirname:
            if not (checkpoints.disk or checkpoints.schedule):
                warn_user(_UNUSED_DIRNAME_WARNING)
            checkpoints = replace(checkpoints, directory=dirname)
        return CheckpointConfig(checkpoints, monitor=monitor)

    trajectory_options = _normalize_options(trajectory_options)
    _check_options(trajectory_options, dirname)
    config = _make_equivalent_config(trajectory_options, stage_count)
    directory = dirname
    if not directory and checkpoints is not None:
        directory = checkpoints.directory
    if not directory and "keep_files" in trajectory_options:
        directory = os.curdir
    package = _find_required_package(trajectory_options, stage_count)
    if is_adaptive and trajectory_options.keys() & {*_LIMIT_OPTIONS, "stride"}:
        is_supported = False  # PETSc ignores limits and strides without the number of steps.
    else:
        is_supported = package is None or (package != _UNSUPPORTED and has_package(package))
    return replace(
        config,
        checkpoints=replace(config.checkpoints, directory=directory),
        monitor=monitor,
        petsc_options=trajectory_options if is_supported else None,
        required_package=package,
        file_options=tuple(name for name in _FILE_OPTIONS if name in trajectory_options),
    )


def _normalize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Remove the options that have their default values, and add the trajectory type."""
    normalized = {
        name: value
        for name, value in options.items()
        if value is not False and (name, value) != ("stride", 1) and name != "save_stack"
    }
    if "stride" in normalized and options.get("save_stack") is False:  # It is true by default.
        normalized["save_stack"] = False
    elif "stride" not in options and "save_stack" in options:
        warn_user(f"-{_PREFIX}save_stack has no effect without -{_PREFIX}stride.")
    normalized.setdefault("type", "memory" if normalized.keys() & _MEMORY_TYPE_OPTIONS else "basic")
    return normalized


def _check_options(options: Mapping[str, Any], dirname: str | None) -> None:
    """Raise a `ValueError` for conflicting options, and warn about those without effect."""
    limit_names = [name for name in _LIMIT_OPTIONS if name in options]
    memory_type_names = sorted(options.keys() & _MEMORY_TYPE_OPTIONS)
    if options["type"] == "basic" and memory_type_names:
        remedy = "It writes every step to disk; use the type memory."
        _raise_conflict("type basic", memory_type_names[0], remedy)
    if limit_names and options.get("memory_type") == "petsc":
        remedy = "It stores every step; use revolve or cams."
        _raise_conflict("memory_type petsc", limit_names[0], remedy)
    for storage in ("ram", "disk"):
        if f"max_cps_{storage}" in options and f"max_units_{storage}" in options:
            _raise_conflict(f"max_cps_{storage}", f"max_units_{storage}", "Set one of the two.")
    if "stride" in options and "revolve_online" in options:
        _raise_conflict("stride", "revolve_online", "Set one of the two.")
    needs_limit = "revolve_online" in options or options.get("memory_type", "petsc") != "petsc"
    if needs_limit and not limit_names:
        raise ValueError(f"Revolve and CAMS need a limit. Add -{_PREFIX}max_cps_ram.")
    uses_disk = any("disk" in name or name == "stride" for name in options)
    if options["type"] != "memory":
        return
    if dirname and not uses_disk:
        warn_user(_UNUSED_DIRNAME_WARNING)
    if "keep_files" in options and not uses_disk:
        warn_user(f"-{_PREFIX}keep_files has no effect: nothing goes to disk.")
    if "file_template" in options:
        warn_user(f"-{_PREFIX}file_template has no effect with the type memory.")


def _raise_conflict(option: str, other_option: str, remedy: str) -> NoReturn:
    raise ValueError(f"-{_PREFIX}{option} conflicts with -{_PREFIX}{other_option}. {remedy}")


def _make_equivalent_config(options: Mapping[str, Any], stage_count: int) -> CheckpointConfig:
    """Return the configuration of a pnode schedule that matches a TSTrajectory with `options`."""
    stores_stages = "solution_only" not in options
    if options["type"] == "basic":
        if stores_stages:
            checkpoints = Checkpoints(schedule=lambda _: SingleDiskStorageSchedule())
            return CheckpointConfig(checkpoints, "disk", is_online=True)
        options = {**options, "stride": 1}

    # A unit is one vector. Revolve divides the units into checkpoints of equal size, whereas CAMS
    # allocates them to states and stage values separately.
    checkpoint_units = stage_count + 1 if stores_stages else 1
    ram_units = options.get("max_units_ram", options.get("max_cps_ram", 0) * checkpoint_units)
    disk_units = options.get("max_units_disk", options.get("max_cps_disk", 0) * checkpoint_units)
    ram_count = ram_units // checkpoint_units
    disk_count = disk_units // checkpoint_units
    has_limit = bool(options.keys() & _LIMIT_OPTIONS)
    if "stride" in options and not disk_units:
        stride = options["stride"]
        return _make_two_level_config(stride, ram_count if has_limit else stride)
    if not has_limit:
        return CheckpointConfig(Checkpoints(stages=stores_stages, graphs=False))

    online = "revolve_online" in options
    if stores_stages and _get_memory_type(options) == "cams" and ram_units + disk_units > 0:
        checkpoints = Checkpoints(memory=ram_units, disk=disk_units, stages=True)
        return CheckpointConfig(checkpoints, is_online=online, is_budget_in_vectors=True)
    if ram_count + disk_count == 0:
        raise ValueError(
            f"The -{_PREFIX}max options allow no checkpoint. Allow at least one checkpoint, or "
            f"{checkpoint_units} unit(s)."
        )
    checkpoints = Checkpoints(ram=ram_count, disk=disk_count, stages=stores_stages)
    return CheckpointConfig(checkpoints, is_online=online)


def _make_two_level_config(stride: int, ram_count: int) -> CheckpointConfig:
    """Store a state on disk every `stride` steps, and `ram_count` in memory within a stride."""

    def make_schedule(_: int | None) -> Any:
        return TwoLevelCheckpointSchedule(stride, ram_count, binomial_storage=StorageType.RAM)

    return CheckpointConfig(Checkpoints(schedule=make_schedule), "two-level", is_online=True)


def _get_memory_type(options: Mapping[str, Any]) -> str:
    """Return the value of `-ts_trajectory_memory_type`, or the one that the limits imply."""
    has_unit_limit = any(name.startswith("max_units") for name in options)
    return str(options.get("memory_type", "cams" if has_unit_limit else "revolve"))


def _find_required_package(options: Mapping[str, Any], stage_count: int) -> str | None:
    """Return the value of `CheckpointConfig.required_package` for `options`."""
    if not options.keys() & _LIMIT_OPTIONS:
        return None
    if _get_memory_type(options) == "cams":
        cams_options = {"type", "solution_only", "memory_type", "max_units_ram"}
        # PETSc rejects a limit below one state with its stages, to which FSAL adds one.
        min_units = 1 if "solution_only" in options else stage_count + 2
        is_supported = (
            "memory_type" in options
            and options.keys() <= cams_options
            and options.get("max_units_ram", 0) >= min_units
        )
        return "cams" if is_supported else _UNSUPPORTED
    # In some modes PETSc treats a limit of 1 as no limit.
    if options.get("max_cps_ram", 0) < 2 or options.get("max_cps_disk", 2) < 2:
        return _UNSUPPORTED
    # Between strides PETSc writes its whole stack to disk.
    if "stride" in options or "max_units_disk" in options:
        return _UNSUPPORTED
    return "revolve"
