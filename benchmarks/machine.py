"""The state of RAM and of the page cache, and the disk's own rate."""

import contextlib
import mmap
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

STEP = 64 << 20
READERS = 8


def proc_bytes(file: str, field: str) -> int:
    return int(Path("/proc", file).read_text().split(field + ":")[1].split()[0]) * 1024


def files_of(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if file.is_file()]


def evict(folder: Path) -> None:
    for file in files_of(folder):
        with file.open("rb") as stream:
            os.fdatasync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm(folder: Path) -> None:
    buffer = bytearray(STEP)
    for file in files_of(folder):
        with file.open("rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass


def touched(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    block.madvise(mmap.MADV_HUGEPAGE)
    block[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
    return block


@contextlib.contextmanager
def squeezed(leave: int | None) -> Iterator[None]:
    """Holds all RAM but `leave` bytes. With more, the page cache would hide the disk."""
    if leave and proc_bytes("meminfo", "SwapTotal"):
        raise SystemExit("swap is on, so the held memory would not stay held")
    with contextlib.ExitStack() as held:
        while leave and proc_bytes("meminfo", "MemAvailable") - STEP > leave:
            held.enter_context(touched(STEP))
        yield


def claim_free_memory(size: int) -> None:
    """A virtual machine may give free memory back to its host within seconds, and the next touch
    then costs ten times as much. So each contender's memory is touched just before it is timed."""
    size = min(size, proc_bytes("meminfo", "MemFree") - 8 * STEP)
    for block in [touched(STEP) for _ in range(size // STEP)]:
        block.close()


def direct_read_rate(folder: Path) -> float:
    """Bytes per second of 4 MiB direct reads, several at once, into memory that is reused."""
    chunk = 4 << 20
    files = files_of(folder)
    descriptors = {file: os.open(file, os.O_RDONLY | os.O_DIRECT) for file in files}
    reads = [(descriptors[f], at) for f in files for at in range(0, f.stat().st_size, chunk)]

    def read_share(first: int) -> int:
        buffer = touched(chunk)
        return sum(os.preadv(fd, [buffer], at) for fd, at in reads[first::READERS])

    start = time.perf_counter()
    with ThreadPoolExecutor(READERS) as pool:
        total = sum(pool.map(read_share, range(READERS)))
    seconds = time.perf_counter() - start
    for descriptor in descriptors.values():
        os.close(descriptor)
    return total / seconds


if __name__ == "__main__":
    claim_free_memory(int(os.environ.get("CLAIM_BYTES", "0")))
