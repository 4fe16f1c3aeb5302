"""Every private or version-bound part of PyTorch and the frameworks that fastopt relies on.

Each has a test in tests/test_compat.py that fails if a new version changes it.
"""
