"""The timing loop, as a pytest-benchmark plugin. Only `Clock` differs between a CPU and a GPU."""

import ctypes
import gc
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch

from bench import counts
from bench.contenders import LEFT_OUT, REPLAYED, Contender, Runner, Workload

ROUNDS = 5  # a contender's turns fall into this many rounds, whose medians show whether a figure repeats


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def mark(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def burst(self, run: Callable[[], object], calls: int) -> float:
        """Seconds per call. In a burst the first is left out, so that the device has work queued, as in training."""
        lead = int(self.on_gpu and calls > 1)
        for _ in range(lead):
            run()
        start = self.mark()
        for _ in range(calls - lead):
            run()
        end = self.mark()
        self.wait()
        return (start.elapsed_time(end) / 1e3 if self.on_gpu else end - start) / (calls - lead)

    def peak_bytes(self, run: Callable[[], object]) -> int:
        """Beyond what was allocated before the call."""
        if not self.on_gpu:
            return counts.peak_bytes(run)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before


def keep_freed_memory() -> None:
    """Have glibc reuse what is freed, as tcmalloc and jemalloc do.

    By default it maps a large tensor anew unless an earlier workload happens to have left a hole that large. The page
    faults then more than double the time of a peer with large temporaries, in some runs and not in others.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max, mallopt = -1, -4, ctypes.CDLL(None).mallopt
        mallopt(m_mmap_max, 0)
        mallopt(m_trim_threshold, -1)


def copy_bandwidth(device: torch.device, size: int) -> float:
    """Bytes read plus written per second, by a copy that is far larger than any cache."""
    source = torch.ones(size // 4, device=device)
    target, clock = source.clone(), Clock(device)
    return 2 * size / statistics.median(clock.burst(lambda: target.copy_(source), 3) for _ in range(5))


@dataclass
class _Entry:
    record: dict[str, Any]
    runner: Runner | None = None
    wall: list[float] = field(default_factory=list)
    turns: list[list[float]] = field(default_factory=list)  # seconds by the clock
    has_had_a_turn: bool = False  # an interrupt may cut its first one short


class Session:
    """Gives each contender of a workload a turn, again and again, and keeps the medians."""

    def __init__(
        self, workloads: list[Workload], device: torch.device, deadline: float, save: Callable[[list[dict]], None]
    ) -> None:
        """`save` gets all records after each workload, so that a run which is cut short loses little."""
        self.save = save
        self.workloads, self.clock, self.deadline = workloads, Clock(device), deadline
        self._records = {id(c): _heading(w, c) | {"note": LEFT_OUT} for w in workloads for c in w.contenders}
        self._current: Workload | None = None
        self._entries: dict[int, _Entry] = {}
        self._tensors = None

    @property
    def records(self) -> list[dict[str, Any]]:
        """One for each contender, even if the run has not come to it."""
        return list(self._records.values())

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        turns = [
            (self, w, c) for w in self.workloads for n in range(w.passes) for c in w.contenders if n < _turns(w, c)
        ]
        names = [f"{workload.name}-{each.algorithm}-{each.name}" for _, workload, each in turns]
        metafunc.parametrize(("session", "workload", "contender"), turns, ids=names)

    def pytest_sessionfinish(self) -> None:
        self._close()

    def turn(self, benchmark: Any, workload: Workload, contender: Contender) -> None:
        if workload is not self._current:
            self._close()
            print(
                f"\n[{self.workloads.index(workload) + 1}/{len(self.workloads)}] {workload.suite}: {workload.name} ",
                end="",
            )
            self._current, self._tensors = workload, workload.tensors() if time.monotonic() < self.deadline else None
        first = id(contender) not in self._entries
        entry = self._entries.setdefault(id(contender), _Entry(_heading(workload, contender)))
        try:
            if first:
                self._warm_up(entry, workload, contender)
            if entry.runner is not None:
                self._time(benchmark, entry, workload, contender)
            if len(entry.turns) == _turns(workload, contender):
                entry.runner = None  # which frees its state
        except Exception as error:  # a peer may fail in any way, which must not end the run
            missing = isinstance(error, ImportError | TimeoutError) or '" cannot run: ' in str(error)  # a backend
            problem = f"{error.name} is not installed" if isinstance(error, ModuleNotFoundError) else str(error)
            verdict = "" if missing else f"failed: {type(error).__name__}: "
            entry.record["note"] = verdict + problem.split("\n")[0][:90]
            entry.runner, entry.turns = None, []
        entry.has_had_a_turn = True

    def _warm_up(self, entry: _Entry, workload: Workload, contender: Contender) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError(LEFT_OUT)
        runner = contender.build(self._tensors)
        prepare = runner.prepare or (lambda: None)
        if not runner.warm:
            prepare()
            runner.run()
        is_counted = workload.counted and not contender.brief
        is_torch_compiled = "compiled" in contender.name and "fastopt" not in contender.name
        if is_counted and not is_torch_compiled and REPLAYED not in contender.name:
            prepare()
            entry.record["peak_bytes"] = self.clock.peak_bytes(runner.run)
        if is_counted and contender.visible:
            prepare()
            counted = counts.count(runner.run)
            entry.record["launches"] = counted.launches
            if not counted.kernels:
                entry.record["operand_bytes"] = counted.operand_bytes
        if runner.optimizer is not None and "parameters" in workload.facts:
            entry.record["kept_bytes"] = counts.kept_bytes(runner.optimizer)
        if contender.timed:
            entry.runner, entry.record["bytes_moved"] = runner, contender.bytes_moved

    def _time(self, benchmark: Any, entry: _Entry, workload: Workload, contender: Contender) -> None:
        run, prepare = entry.runner.run, entry.runner.prepare
        calls, rounds = 1 if prepare or contender.brief else workload.burst, 1 if contender.brief else workload.rounds

        def setup() -> None:
            if prepare:
                prepare()
            self.clock.wait()

        clocked: list[float] = []
        with entry.runner.context():
            benchmark.pedantic(lambda: clocked.append(self.clock.burst(run, calls)), setup=setup, rounds=rounds)
        entry.turns.append(clocked)
        entry.wall += [seconds / calls for seconds in benchmark.stats.stats.data]

    def _close(self) -> None:
        for contender, entry in self._entries.items():
            if entry.turns:
                length = -(-len(entry.turns) // ROUNDS)
                rounds = [entry.turns[first : first + length] for first in range(0, len(entry.turns), length)]
                entry.record["wall_ms"], entry.record["ms"] = _median_ms([entry.wall]), _median_ms(entry.turns)
                entry.record["ms_by_round"] = list(map(_median_ms, rounds))
            if entry.has_had_a_turn:
                self._records[contender] = {key: value for key, value in entry.record.items() if value is not None}
        self._current, self._entries, self._tensors = None, {}, None
        self.save(self.records)
        gc.collect()


def _heading(workload: Workload, contender: Contender) -> dict[str, Any]:
    names = {"suite": workload.suite, "workload": workload.name, "algorithm": contender.algorithm}
    return names | {"name": contender.name} | workload.facts


def _turns(workload: Workload, contender: Contender) -> int:
    return 1 if contender.brief else min(contender.turns or workload.passes, workload.passes)


def _median_ms(turns: list[list[float]]) -> float:
    return round(1e3 * statistics.median(seconds for turn in turns for seconds in turn), 4)
