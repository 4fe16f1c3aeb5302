"""KFAC, which builds on the taps, layer kinds and factorisation of `second_order`.

`layers` says which weights are preconditioned, `capture` sums their rows, `factors` averages and inverts those sums,
and `products` applies the inverses. `optimizer` puts them in order around the backends' `kfac`.
"""
