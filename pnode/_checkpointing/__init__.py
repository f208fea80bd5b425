"""Checkpointing: what a solve stores for its backward pass, where, and what it recomputes.

State n is the solution at the start of step n. The *data* of a step are what its adjoint needs:
its autograd graphs, or its stage values, from which the graphs can be rebuilt without a step.

A *schedule* is an iterator of actions. It works on integers only, and never sees a tensor or an
equation. `pnode._integrator.trajectory` executes the actions.

- `checkpoints`: `Checkpoints`, the public argument of `solve`.
- `config`: that argument combined with PETSc's `-ts_trajectory_*` options.
- `selection`: the choice of a schedule for a configuration.
- `actions`: the action types, and an adapter for the checkpoint_schedules library.
- `schedules`: the offline and the online schedule, which `mixed_schedule` and `dynamic` plan.
- `storage`: checkpoints in memory and on disk.

Adding a schedule
-----------------
A `checkpoint_schedules.CheckpointSchedule` needs no change to pnode: pass
`Checkpoints(schedule=lambda step_count: MySchedule(step_count))`. To add a built-in schedule:

1. In `schedules`, write a generator that takes a `ScheduleState` and yields `CheckpointAction`
   values. This one stores nothing, and recomputes each step from the initial state::

       def plan_quadratic_schedule(state):
           step_index = 0
           while step_index != state.step_count:  # None until the last step, if adaptive.
               yield Advance(step_index, None, None)
               step_index += 1
           for last_index in reversed(range(state.step_count)):
               yield Restore(0, None)
               for step_index in range(last_index):
                   yield Advance(step_index, None, None)
               yield Advance(last_index, None, WORK)
               yield Reverse(last_index)

   - `Advance(step_index, state_storage, data_storage)` stores the step's state and its data. A
     storage is `RAM`, `DISK`, `WORK` (for autograd graphs) or None.
   - The forward pass consumes one `Advance` for each step, in order, after it has taken that
     step. `DeleteState`, `DeleteStepData` and `MoveToDisk` may precede each `Advance`.
   - The backward pass consumes the rest. It needs one `Reverse` for each step, last to first, at
     a time when the data of that step are stored. After a `Reverse`, the next `Advance` must
     follow a `Restore`.
   - Each later backward pass calls the generator again, with `state.step_count` known, and executes
     all its actions from the initial state.
   - `state.capacity` is the limit to respect. It can change during the forward pass.
   - The actions may depend only on `state`, so that all MPI ranks execute the same ones.

2. Return it from `selection.select_schedule`, with the name for `stats.checkpointing`. If users
   must request it, add a field to `Checkpoints`, include that in `CheckpointConfig.is_default`, and
   list the name in docs/memory.md.
3. Test it with `simulate_schedule` in tests/checkpointing/test_schedules.py, which checks these
   rules without solving an equation, and returns the counts to compare with the limits.
"""
