"""Importing this speeds up Triton's interpreter, and changes none of its results."""

import dataclasses

from triton.runtime import interpreter

# It works out an overflow check for every integer operation, and then ignores the result outside debug mode.
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

known, numpy_dtype_of = {}, interpreter._get_np_dtype


def remembered(dtype):
    if dtype.name not in known:
        known[dtype.name] = numpy_dtype_of(dtype)
    return known[dtype.name]


interpreter._get_np_dtype = remembered
