"""The output of `-help`.

PETSc's objects would list every option that they can read, including those that pnode rejects, and
none of those that pnode implements. So their output is disabled, and this table is printed instead.
"""

from functools import cache

from pnode._petsc.runtime import get_petsc

# For each section, each option's name followed by its argument, and its description.
OPTION_HELP = {
    "Methods": {
        "ts_type <rk|euler|arkimex|dirk|beuler|cn|theta>": "Family of methods",
        "ts_rk_type <name>": "Explicit tableau, such as 3bs, 4, 5dp or tsit5",
        "ts_arkimex_type <name>": "IMEX pair, such as 2e, 3, 4 or 5",
        "ts_arkimex_fully_implicit": "Treat both terms of an IMEX equation implicitly",
        "ts_dirk_type <name>": "Diagonally implicit tableau, such as es213sal",
        "ts_theta_theta <number>": "Position of the stage, in (0, 1]",
        "ts_theta_endpoint": "Use the endpoint form of the theta method",
    },
    "Step sizes": {
        "ts_time_step <number>": "Size of fixed steps, or of the first adaptive step",
        "ts_dt <number>": "The same",
        "ts_max_steps <count|unlimited>": "Raise an error after this many steps",
        "ts_rtol <number>": "Relative tolerance",
        "ts_atol <number>": "Absolute tolerance",
        "ts_exact_final_time <matchstep>": "The last step always ends at the final time",
        "ts_adapt_type <none|basic|dsp>": "Fixed steps, or a step size controller",
        "ts_adapt_dt_min <number>": "Smallest step",
        "ts_adapt_dt_max <number>": "Largest step",
        "ts_adapt_safety <number>": "Safety factor",
        "ts_adapt_reject_safety <number>": "Further safety factor after a rejected step",
        "ts_adapt_clip <low,high>": "Bounds on the ratio of consecutive step sizes",
        "ts_adapt_wnormtype <2|infinity>": "Norm of the error estimate",
        "ts_adapt_always_accept": "Reject no step",
        "ts_adapt_dsp_filter <name>": "Filter of the dsp controller, such as PI42 or H211b",
        "ts_adapt_dsp_pid <i,p,d>": "Gains of the dsp controller",
        "ts_adapt_dsp_kbeta <b1,b2,b3>": "Filter coefficients of the error ratios",
        "ts_adapt_dsp_alpha <a2,a3>": "Filter coefficients of the step size ratios",
    },
    "Checkpoints": {
        "ts_save_trajectory": "Store the steps in a TSTrajectory instead of autograd graphs",
        "ts_trajectory_type <basic|memory>": "Store them on disk, or in memory",
        "ts_trajectory_solution_only": "Store no stage values",
        "ts_trajectory_max_cps_ram <count>": "Limit on the checkpoints in memory",
        "ts_trajectory_max_cps_disk <count>": "Limit on the checkpoints on disk",
        "ts_trajectory_max_units_ram <count>": "Limit on the vectors in memory",
        "ts_trajectory_max_units_disk <count>": "Limit on the vectors on disk",
        "ts_trajectory_memory_type <revolve|cams|petsc>": "Schedule for those limits",
        "ts_trajectory_revolve_online": "Use the online schedule, even for fixed steps",
        "ts_trajectory_stride <count>": "Keep this many steps in memory, and the rest on disk",
        "ts_trajectory_save_stack <bool>": "Write every step of a stride, not only the first",
        "ts_trajectory_dirname <path>": "Parent directory of the files",
        "ts_trajectory_file_template <TS-%06d.bin>": "Names of the files of the type basic",
        "ts_trajectory_keep_files": "Do not delete the files",
    },
    "Monitors and views": {
        "ts_monitor [viewer]": "Print the time and the size of each step",
        "ts_monitor_extreme [viewer]": "Print the extreme values of each state",
        "ts_monitor_solution [viewer]": "View each state",
        "ts_monitor_solution_interval <count>": "View only one state in so many",
        "ts_monitor_wall_clock_time [viewer]": "Print the wall time of each step",
        "ts_monitor_cancel": "Disable the monitors",
        "ts_adapt_monitor": "Print each decision of the controller",
        "ts_adjoint_monitor [viewer]": "Print each adjoint step",
        "ts_trajectory_monitor": "Print each checkpoint action",
        "ts_view [ascii viewer]": "Describe the method, the tolerances and the work of each solve",
        "ts_view_solution [viewer]": "View the final state",
        "ts_adjoint_view_solution [viewer]": "View the gradient of the initial state",
    },
    "Implicit methods": {
        "snes_rtol <number>": "Tighten the tolerance of Newton's method",
        "snes_max_it <count>": "Iteration limit of Newton's method",
        "snes_linesearch_type <name>": "Line search",
        "snes_ksp_ew": "Choose the linear tolerance by the rule of Eisenstat and Walker",
        "snes_lag_preconditioner <count>": "Number of linear solves that a preconditioner serves",
        "snes_mf": "Use matrix-free GMRES",
        "snes_fd": "Factor the dense Jacobian",
        "snes_monitor [viewer]": "Print each Newton iteration",
        "snes_converged_reason [viewer]": "Print the result of each nonlinear solve",
        "snes_view [viewer]": "Describe the nonlinear solver",
        "ksp_type <name>": "Krylov method of the forward pass, with its -ksp_* options",
        "ksp_monitor [viewer]": "Print each Krylov iteration",
        "ksp_converged_reason [viewer]": "Print the result of each linear solve",
        "ksp_view [viewer]": "Describe the linear solver",
        "pc_type <name>": "Preconditioner of both passes, with the options of its type",
    },
}


@cache
def _consume_help_option() -> bool:
    """Remove `-help` from the global database, and return whether it was set.

    PETSc looks for it there even when it configures an object that has a private database.
    """
    database = get_petsc().Options()
    is_set = bool(database.hasName("help"))
    database.delValue("help")
    return is_set


@cache
def print_help_if_requested(prefix: str) -> None:
    """Print the options of the solves with an options prefix, once, if `-help` was set."""
    if not _consume_help_option():
        return
    print_line = get_petsc().Sys.Print
    for title, descriptions in OPTION_HELP.items():
        print_line(f"{'-' * 40}\npnode options: {title}")
        for usage, description in descriptions.items():
            print_line(f"  -{prefix}{usage}: {description}")
