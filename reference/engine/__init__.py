"""What runs the equations: batches, formats, pieces, shards and sums. A reader of a paper needs none of it.

The equations themselves use only `scalars` and `norms`.
"""
