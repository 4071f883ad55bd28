"""Spares Triton's interpreter the work that changes no result, which is most of its time."""

import dataclasses
import functools


def speed_up(monkeypatch):
    from triton.runtime import interpreter

    # It computes each integer operation's overflow check, and outside debug mode throws the answer away.
    builder = interpreter.interpreter_builder
    if not builder.options.debug:
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))

    # It builds a table of all types for each look-up. A block's type can't be hashed, but its elements' can.
    look_up = interpreter._get_np_dtype
    remembered = functools.cache(look_up)
    monkeypatch.setattr(
        interpreter,
        "_get_np_dtype",
        lambda kind: look_up(kind) if kind.scalar.is_ptr() else remembered(kind.scalar),
    )

    # Every nested call patches the language again, though once a launch for each module is enough.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_afresh(executor, *args, **kwargs):
        patched.clear()  # a launch undoes its patches when it ends
        try:
            return launch(executor, *args, **kwargs)
        finally:
            patched.clear()

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
