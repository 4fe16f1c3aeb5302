"""The one pytest-benchmark case, which `timing.Session` parametrises. Run it with `python -m bench`."""


def test_turn(benchmark, session, workload, contender):
    session.turn(benchmark, workload, contender)
