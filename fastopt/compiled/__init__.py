"""The compiled reference: on a CPU, each sweep of a step is one vectorised, threaded loop of C.

No algorithm or format is written here. The reference's own code runs once on symbols, and what it did becomes the loop.

    recording   `symbols.py` and `operations.py` stand in for tensors, and `recording.py` makes a program of `graph.py`
    writing C   `source.py` and `expressions.py`, with `arithmetic.h` and `sweep.h`
    building    `build.py`
    stepping    `first_order.py` and `merge.py` fill in a `table.py`, which `runner.c` takes through its sweeps
"""
