"""The figures of one run of a peer, under the keys that examples/generate/measure.h prints."""

import itertools
import json
import resource
import statistics
import subprocess
import sys
import time

import machine
from machine import proc_bytes


class Stopwatch:
    """Mark once after the load, then after each token."""

    def __init__(self) -> None:
        # In another process, so that it does not count as this one's peak.
        subprocess.run([sys.executable, machine.__file__], check=True)
        self.baseline = proc_bytes("self/status", "VmRSS")
        self.start = time.perf_counter()
        self.marks: list[float] = []

    def mark(self) -> None:
        self.marks.append(time.perf_counter() - self.start)

    def report(self, **more: object) -> None:
        steps = [later - earlier for earlier, later in itertools.pairwise(self.marks[1:])]
        usage = resource.getrusage(resource.RUSAGE_SELF)
        figures = {
            "load_s": self.marks[0],
            "ready_s": self.marks[:2][-1],
            "s_per_token": statistics.median(steps) if steps else None,
            "peak_rss_bytes": proc_bytes("self/status", "VmHWM"),
            "baseline_rss_bytes": self.baseline,
            "disk_read_bytes": usage.ru_inblock * 512,
            "disk_written_bytes": usage.ru_oublock * 512,
        }
        print(json.dumps(figures | more))
