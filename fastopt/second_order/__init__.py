"""The second-order optimizer.

Capturing signals: `capture`, `layers`, and the extra passes of `fisher` and `gauss_newton`.
Curvature and its inverse: `shapes`, `block`, `factorise`, `precondition`.
The update: `optimizer`, `config`, `cycle`, and the backends' `chain`. Several ranks: `distributed`.
"""
