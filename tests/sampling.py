"""Choosing a few cases that stand for many. The same cases are chosen in every run."""

import itertools
import zlib


def covering(cases, together, options_of=dict):
    """Few of the cases, among which every `together` options still meet in each way that they do among all."""
    meetings = [set(itertools.combinations(options_of(case).items(), together)) for case in cases]
    missing, chosen = set().union(*meetings), []
    while missing:
        best = max(range(len(cases)), key=lambda index: len(meetings[index] & missing))
        chosen.append(cases[best])
        missing -= meetings[best]
    return chosen


def of_kernel_cases(items):
    """The test items to run when kernels are interpreted.

    `make simulate` runs all of a kernel test's cases compiled, so one is enough here. It leaves out the tests on
    several ranks, and of those each value of each parameter stays.
    """
    kept, by_function = set(), {}
    for item in items:
        if item.get_closest_marker("kernel") and hasattr(item, "callspec"):
            by_function.setdefault(item.function, []).append(item)
        else:
            kept.add(item)
    for cases in by_function.values():
        cases.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))  # so that the tests choose different classes
        kept.update(covering(cases, 1, _parameters) if "ranks" in cases[0].fixturenames else cases[:1])
    return kept


def _parameters(item):
    return {name: repr(value) for name, value in item.callspec.params.items()}
