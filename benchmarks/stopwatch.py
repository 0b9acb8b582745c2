"""The figures of one run of a peer, under the keys that examples/generate/measure.h prints."""

import json
import resource
import statistics
import subprocess
import sys
import time

import machine
from machine import proc_bytes


class Stopwatch:
    """Mark once after the load, then after each pass of the model."""

    def __init__(self) -> None:
        # In another process, so that it does not count as this one's peak.
        subprocess.run([sys.executable, machine.__file__], check=True)
        self.baseline = proc_bytes("self/status", "VmRSS")
        self.start = time.perf_counter()
        self.marks: list[float] = []
        self.steps: list[tuple[float, int]] = []

    def mark(self, tokens: int = 1) -> None:
        """`tokens` are those that the pass made, or 0 for a pass over prompts."""
        self.marks.append(time.perf_counter() - self.start)
        if len(self.marks) > 2 and tokens:
            self.steps.append((self.marks[-1] - self.marks[-2], tokens))

    def report(self, **more: object) -> None:
        steps = [seconds / tokens for seconds, tokens in self.steps]
        counts = [tokens for _, tokens in self.steps]
        usage = resource.getrusage(resource.RUSAGE_SELF)
        figures = {
            "load_s": self.marks[0],
            "ready_s": self.marks[:2][-1],
            "s_per_token": statistics.median(steps) if steps else None,
            "mean_s_per_token": statistics.fmean(steps, counts) if steps else None,
            "peak_rss_bytes": proc_bytes("self/status", "VmHWM"),
            "baseline_rss_bytes": self.baseline,
            "disk_read_bytes": usage.ru_inblock * 512,
            "disk_written_bytes": usage.ru_oublock * 512,
        }
        print(json.dumps(figures | more))
