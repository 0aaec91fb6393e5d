"""Trace a function along all of its branches into one tape."""

import dis
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from probode.arrays import Floats, Indices
from probode.field import rules, tape
from probode.field.recorder import Guard, Recorder, Untraceable
from probode.field.sandbox import Sandbox, is_sandboxed
from probode.field.symbols import Symbol, SymbolArray, slots_of

MAX_PATHS = 64

# How to call a user's function: (fun, args, t, y) -> its values, for numbers and for symbols alike.
Convention = Callable[[Any, tuple[Any, ...], Any, Any], Any]


class Trace(NamedTuple):
    code: Indices
    values: Floats
    outputs: Indices
    has_switches: bool = False
    has_guards: bool = False  # it is NaN wherever the function raises an exception


def trace(call: Convention, fun: Any, args: tuple[Any, ...], inputs: int) -> Trace:
    """Record `call(fun, args, t, y)` for a y of length `inputs`, or raise `Untraceable`."""
    if isinstance(fun, Trace):  # recorded already, as a torch function is
        return fun
    recorder = Recorder(inputs)
    try:
        return _record(Sandbox(recorder, buffers=False), call, fun, args, inputs)
    except Untraceable:
        if not recorder.wants_buffers:
            raise
    return _record(Sandbox(Recorder(inputs), buffers=True), call, fun, args, inputs)


def _record(sandbox: Sandbox, call: Convention, fun: Any, args: tuple[Any, ...], inputs: int) -> Trace:
    recorder, has_guards = sandbox.recorder, False

    def follow_path() -> Indices | None:
        """The outputs, or None if the function raises on this path."""
        nonlocal has_guards
        recorder.conditions, recorder.formatted, outputs = [], False, None
        y = SymbolArray(recorder, np.arange(tape.STATE_SLOT, tape.STATE_SLOT + inputs))
        try:
            result = call(twin, twin_args, Symbol(recorder, tape.TIME_SLOT), y)
        except Exception as cause:
            if not (recorder.conditions and _is_deliberate(cause)):
                raise
            has_guards = True
        else:
            outputs = np.asarray(slots_of(recorder, result)).flatten()
            if recorder.formatted:
                recorder.refuse("it prints or formats t or y")
        sandbox.end_call(outputs)
        return outputs

    try:
        twin, twin_args = sandbox.admit(fun), tuple(map(sandbox.admit, args))
        outputs = follow_path()
        if recorder.decisions:
            outputs = _merge_paths(recorder, outputs, follow_path)
    except Exception as cause:
        recorder.wants_buffers |= "read-only" in str(cause)
        recorder.refuse(recorder.refusal or f"on symbols it raised {type(cause).__name__}: {cause}")
    if recorder.refusal or outputs is None:  # a refusal may be swallowed by a bare `except`
        raise Untraceable(recorder.refusal or "on symbols it always raises an exception")
    code, values = recorder.finish()
    sandbox.check_buffers(code)
    return Trace(code, values, outputs.astype(np.uint32), recorder.has_switches, has_guards)


def _is_deliberate(cause: Exception) -> bool:
    """Whether `cause` comes from the user's own `raise` or `assert`, and not from the symbols."""
    *_, (frame, _) = traceback.walk_tb(cause.__traceback__)
    raised = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
    return isinstance(cause, Guard) or (raised and is_sandboxed(frame))


def _merge_paths(recorder: Recorder, first: Any, follow_path: Callable[[], Any]) -> Indices | None:
    """Follow every other path, depth first, and select among their results."""
    paths = 1

    def merge_from(depth: int, outputs: Any) -> Any:
        nonlocal paths
        decisions, conditions = recorder.decisions, recorder.conditions
        for fork in range(len(conditions) - 1, depth - 1, -1):
            paths += 1
            if paths > MAX_PATHS:
                recorder.refuse(f"it has over {MAX_PATHS} paths through its branches")
            recorder.decisions = [*decisions[:fork], False]
            otherwise = merge_from(fork + 1, follow_path())
            if outputs is None and otherwise is None:
                continue
            nan = np.full_like(otherwise if outputs is None else outputs, recorder.constant(np.nan))
            outputs, otherwise = (nan if branch is None else branch for branch in (outputs, otherwise))
            if otherwise.shape != outputs.shape:
                recorder.refuse("its branches return different shapes")
            choices = SymbolArray(recorder, outputs), SymbolArray(recorder, otherwise)
            outputs = rules.where(Symbol(recorder, conditions[fork]), *choices).slots
        return outputs

    return merge_from(0, first)
