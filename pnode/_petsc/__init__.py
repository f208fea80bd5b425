"""Wrappers around PETSc. This is the only package that imports petsc4py.

Importing it initializes neither PETSc nor MPI; the first call of `runtime.get_petsc` does.

- Time stepping: `ts` (forward and adjoint steps), `ts_pool` (reuse of TS objects), `adapt` (step
  size control) and `trajectory` (TSTrajectory).
- Algebraic solvers: `snes` (Newton and Krylov solvers), `pc` (preconditioners) and `sparse`
  (assembly and coloring).
- Methods: `tableaus` (selection) and `dirk_tableaus` (ARKIMEX and DIRK coefficients).
- Options: `options` (`-ts_*`), `solver_options` (`-snes_*`, `-ksp_*`, `-pc_*`), `option_values`
  and `command_line`.
- The process: `runtime` (initialization and ctypes calls), `installation`, `finalization`,
  `callback_errors`, `parallel` and `cuda`.
"""
