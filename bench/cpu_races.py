"""The compiled reference beside its peers: which records to compare, and the most that the ratio should be."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from bench import models
from bench.contenders import SEPARATE_CALLS, YARDSTICK
from bench.report import Results, find

Record = dict[str, Any]
_FLOAT32, _BFLOAT16 = ([f"{model}, {dtype}" for model in models.MODELS] for dtype in ("float32", "bfloat16"))
_MERGES = [f"ResNet-50, {tasks} tasks" for tasks in (2, 4, 8)]


class Race(NamedTuple):
    label: str
    suite: str
    workloads: list[str]
    algorithm: str
    bound: float
    peer: str | None = None  # by default, the fastest one with the same algorithm
    peers_algorithm: str | None = None

    def records(self, results: Results, ours: str) -> Iterator[tuple[Record, Record]]:
        """That contender of ours and the peer, for each workload on which both were timed."""
        for workload in self.workloads:
            timed = [record for record in find(results, self.suite, workload=workload) if "ms" in record]
            own = [each for each in timed if (each["algorithm"], each["name"]) == (self.algorithm, ours)]
            if own and (peers := list(filter(self._is_a_peer, timed))):
                yield own[0], min(peers, key=lambda record: record["ms"])

    def _is_a_peer(self, record: Record) -> bool:
        is_named = record["name"] == self.peer if self.peer else "fastopt" not in record["name"]
        return is_named and record["algorithm"] == (self.peers_algorithm or self.algorithm)


RACES = [
    Race("Clipped, averaged AdamW", "whole", _FLOAT32, "AdamW, clipped and averaged", 0.9, SEPARATE_CALLS),
    Race("bfloat16 AdamW, with remainders", "bfloat16", _BFLOAT16, "AdamW", 1.4, YARDSTICK),
    Race("bfloat16 AdamW, stochastic", "bfloat16", _BFLOAT16, "AdamW, stochastic", 1.8, YARDSTICK, "AdamW"),
    Race("bfloat16 AdamW, 8-bit", "bfloat16", _BFLOAT16, "AdamW, 8-bit", 2.8, YARDSTICK, "AdamW"),
    Race("bfloat16 AdamW, 8-bit", "bfloat16", _BFLOAT16, "AdamW, 8-bit", 0.33, "bitsandbytes"),
    Race("LAMB", "step", _FLOAT32, "LAMB", 0.55),
    Race("RAdam", "step", _FLOAT32, "RAdam", 0.55),
    Race("GradVac's merge", "merge", _MERGES, "GradVac", 0.55, "TorchJD"),
    Race("UPGrad's merge", "merge", _MERGES, "UPGrad", 0.55, "TorchJD"),
]
