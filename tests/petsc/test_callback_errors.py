"""The C callbacks through which PETSc evaluates the stages."""

import ctypes
import gc
import itertools
import operator
import signal

import pytest
import torch

import pnode
from pnode._core.communicator import SERIAL_COMMUNICATOR
from pnode._petsc import ts_pool
from pnode._petsc.callback_errors import ERROR_CODE, CallbackErrorHandler


@pytest.mark.parametrize(
    "error_type", [ValueError, StopIteration, GeneratorExit, KeyboardInterrupt]
)
def test_c_callback_stores_exception_and_then_fails(error_type):
    calls = []

    def fail_in_second_call():
        calls.append(None)
        if len(calls) == 2:
            raise error_type("injected")

    handler = CallbackErrorHandler(SERIAL_COMMUNICATOR)
    callback = handler.make_c_callback(fail_in_second_call)
    error_codes = []
    with pytest.raises(error_type, match="injected"):
        handler.run(lambda: error_codes.extend([callback() for _ in range(4)]))
    assert error_codes == [0, 0, 0, 0]
    assert callback() == ERROR_CODE
    assert len(calls) == 2


def test_interrupt_that_arrives_while_petsc_runs_is_stored():
    pnode.solve(lambda t, y: -y, torch.ones(2), [0, 1], method="rk4")
    stepper = ts_pool._serial_pool.pop()
    stage_indices = []
    stepper.prepare_step(0.0, 0.1, lambda index, *_: stage_indices.append(index))
    # No bytecode runs between these calls, so the first stage's callback receives the signal.
    calls = [(ctypes.PyDLL(None)["raise"], signal.SIGINT), (stepper.ts.step,)]
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        list(itertools.starmap(operator.call, calls))
        assert isinstance(stepper.error_handler.error, KeyboardInterrupt)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
        stepper.destroy()
    assert not stage_indices


def test_freeing_c_callback_stores_no_exception():
    handler = CallbackErrorHandler(SERIAL_COMMUNICATOR)
    assert handler.make_c_callback(lambda: None)() == 0
    gc.collect(0)
    assert handler.error is None
