"""The multi-task family, in three parts.

The `merger` runs the tasks' backward `passes`, keeps their `totals`, averages those over ranks and adds them up.
A `weighting` turns their Gram matrix into the weights of that sum. The `wrapper` steps an optimizer and a scaler.
"""
