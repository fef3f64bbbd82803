"""The memory that a process takes of the card, read from outside, and so alike for any program.

It has the CUDA context, all that the allocator holds, and the graphs with their private pools.
"""

import ctypes
import time

from .machine import Kind
from .scratch import Process, Scratch

# Seldom, since the driver answers under a lock that launches also take.
SECONDS_BETWEEN_READINGS = 0.2


class Gauge:
    """Make it before the process starts, and let nothing else use the card meanwhile."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self.nvml: ctypes.CDLL | None = None
        self.handle = ctypes.c_void_p()
        card = scratch.machine.card
        if card and scratch.machine.kind is Kind.CARD:
            try:
                self.open(card.uuid)
            except (OSError, AttributeError) as fault:
                scratch.log(f"The card's memory cannot be read: {fault}")
        self.before = self.used_bytes()

    def open(self, uuid: str) -> None:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        find = nvml.nvmlDeviceGetHandleByUUID
        if status := nvml.nvmlInit_v2() or find(uuid.encode(), ctypes.byref(self.handle)):
            raise OSError(f"NVML gives error {status} for {uuid}")
        self.nvml = nvml

    def used_bytes(self) -> int | None:
        total_free_used = (ctypes.c_ulonglong * 3)()
        if not self.nvml or self.nvml.nvmlDeviceGetMemoryInfo(self.handle, total_free_used):
            return None
        return total_free_used[2]

    def peak_bytes(self, process: Process) -> int | None:
        """Waits for the process to end. `None` if there was nothing to read."""
        readings = []
        while process.status is None:
            self.scratch.check_time(f"it was waiting for {process.line}")
            readings.append(self.used_bytes() or 0)
            time.sleep(SECONDS_BETWEEN_READINGS)
        if self.before is None:
            return process.counts().get("peak_reserved_bytes_0")
        return max(max(readings, default=0) - self.before, 0) or None
