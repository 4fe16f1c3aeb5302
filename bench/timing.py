"""The timing loop, as a pytest-benchmark plugin. Only `Clock` differs between a CPU and a GPU."""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest
import torch

from bench import counts
from bench.contenders import REPLAYED, Contender, Runner, Workload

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


class Session:
    """Gives each contender of a workload a turn, again and again, and keeps the medians."""

    def __init__(
        self, workloads: list[Workload], device: torch.device, deadline: float, save: Callable[[list[dict]], None]
    ) -> None:
        """`save` gets all records after each workload, so that a run which is cut short loses little."""
        self.save = save
        self.workloads, self.clock, self.deadline = workloads, Clock(device), deadline
        self.records: list[dict[str, Any]] = []
        self._current: Workload | None = None
        self._entries: dict[int, _Entry] = {}
        self._tensors = None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        turns = [
            (self, w, c)
            for w in self.workloads
            for n in range(w.passes)
            for c in w.contenders
            if n < (c.turns or w.passes)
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
        names = {"suite": workload.suite, "workload": workload.name, "algorithm": contender.algorithm}
        entry = self._entries.setdefault(id(contender), _Entry(names | {"name": contender.name} | workload.facts))
        try:
            if first:
                self._warm_up(entry, workload, contender)
            if entry.runner is not None:
                self._time(benchmark, entry, workload)
        except Exception as error:  # a peer may fail in any way, which must not end the run
            missing = isinstance(error, ImportError | TimeoutError) or 'backend="triton" cannot run' in str(error)
            problem = f"{error.name} is not installed" if isinstance(error, ModuleNotFoundError) else str(error)
            verdict = "" if missing else f"failed: {type(error).__name__}: "
            entry.record["note"] = verdict + problem.split("\n")[0][:90]
            entry.runner = None

    def _warm_up(self, entry: _Entry, workload: Workload, contender: Contender) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError("left out, as the run's time was up")
        runner = contender.build(self._tensors)
        prepare = runner.prepare or (lambda: None)
        if not runner.warm:
            prepare()
            runner.run()
        if workload.counted and "compiled" not in contender.name and REPLAYED not in contender.name:
            prepare()
            entry.record["peak_bytes"] = self.clock.peak_bytes(runner.run)
        if workload.counted and contender.visible:
            prepare()
            entry.record["launches"] = counts.count(runner.run).launches
        if runner.optimizer is not None and "parameters" in workload.facts:
            entry.record["kept_bytes"] = counts.kept_bytes(runner.optimizer)
        if contender.timed:
            entry.runner, entry.record["bytes_moved"] = runner, contender.bytes_moved

    def _time(self, benchmark: Any, entry: _Entry, workload: Workload) -> None:
        run, prepare = entry.runner.run, entry.runner.prepare
        calls = 1 if prepare else workload.burst

        def setup() -> None:
            if prepare:
                prepare()
            self.clock.wait()

        clocked: list[float] = []
        benchmark.pedantic(lambda: clocked.append(self.clock.burst(run, calls)), setup=setup, rounds=workload.rounds)
        entry.turns.append(clocked)
        entry.wall += [seconds / calls for seconds in benchmark.stats.stats.data]

    def _close(self) -> None:
        for entry in self._entries.values():
            if entry.runner is not None and entry.turns:
                length = -(-len(entry.turns) // ROUNDS)
                rounds = [entry.turns[first : first + length] for first in range(0, len(entry.turns), length)]
                entry.record["wall_ms"], entry.record["ms"] = _median_ms([entry.wall]), _median_ms(entry.turns)
                entry.record["ms_by_round"] = list(map(_median_ms, rounds))
            self.records.append({key: value for key, value in entry.record.items() if value is not None})
        self._current, self._entries, self._tensors = None, {}, None
        self.save(self.records)
        gc.collect()


def _median_ms(turns: list[list[float]]) -> float:
    return round(1e3 * statistics.median(seconds for turn in turns for seconds in turn), 4)
