"""Every private or version-bound part of PyTorch and the frameworks that fastopt relies on.

Each has a test in tests/compat/ that fails if a new version changes it.
"""
