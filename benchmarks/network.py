"""Two hosts on this machine, and the link between them. It needs root and iproute2."""

import collections
import contextlib
import fcntl
import json
import multiprocessing
import os
import select
import struct
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass

HOSTS = [f"bigtorch-{os.getpid()}-{rank}" for rank in range(2)]
DEVICE = "link0"
# These are from linux/if_tun.h.
TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x0002, 0x1000
LARGEST_FRAME = 65_535


@dataclass(frozen=True)
class Link:
    # The arguments of tc's token bucket at each end.
    rate: str = ""
    # The seconds for which each frame is held.
    delay: float = 0


def call(command: str) -> str:
    return subprocess.run(command.split(), check=True, capture_output=True, text=True).stdout


def relay(source: int, target: int, delay: float) -> None:
    """Many kernels lack netem, so this holds the frames. It must wake at once beside busy ranks."""
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    held: collections.deque[tuple[float, bytes]] = collections.deque()
    while True:
        timeout = max(held[0][0] - time.perf_counter(), 0) if held else None
        if select.select([source], [], [], timeout)[0]:
            held.append((time.perf_counter() + delay, os.read(source, LARGEST_FRAME)))
        while held and held[0][0] <= time.perf_counter():
            os.write(target, held.popleft()[1])


def add_tap(host: str, cleanup: contextlib.ExitStack) -> int:
    tap, name = os.open("/dev/net/tun", os.O_RDWR), f"tap{os.getpid()}"
    cleanup.callback(os.close, tap)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH", name.encode(), IFF_TAP | IFF_NO_PI))
    call(f"ip link set {name} netns {host} name {DEVICE} mtu 65000")
    return tap


@contextlib.contextmanager
def two_hosts(link: Link) -> Iterator[None]:
    """They are network namespaces that reach each other, and nothing else."""
    with contextlib.ExitStack() as cleanup:
        for host in HOSTS:
            call(f"ip netns add {host}")
            cleanup.callback(call, f"ip netns delete {host}")
        taps = [add_tap(host, cleanup) for host in HOSTS if link.delay]
        if not taps:
            ends = [f"name {DEVICE} netns {host}" for host in HOSTS]
            call(f"ip link add {ends[0]} type veth peer {ends[1]}")
        for rank, host in enumerate(HOSTS):
            call(f"ip -n {host} address add 10.0.0.{rank + 1}/24 dev {DEVICE}")
            call(f"ip -n {host} link set {DEVICE} up")
            call(f"ip -n {host} link set lo up")
            if link.rate:
                call(f"tc -n {host} qdisc add dev {DEVICE} root tbf {link.rate} latency 100ms")
        for ends_of_relay in zip(taps, reversed(taps), strict=True):
            context = multiprocessing.get_context("fork")
            process = context.Process(target=relay, args=(*ends_of_relay, link.delay))
            process.start()
            cleanup.callback(process.kill)
        # The kernel takes up to a second to report that the link is running.
        time.sleep(1.5)
        yield


def sent_bytes() -> int:
    """What the first host has sent."""
    link = json.loads(call(f"ip -n {HOSTS[0]} -json -stats link show {DEVICE}"))
    return int(link[0]["stats64"]["tx"]["bytes"])
