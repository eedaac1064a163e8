"""Long cables, for kernels without netem. Each joins two TAP devices, nearN and farN, and delays every frame.

The arguments are the number of cables, and the delay in seconds.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_TUNSETIFF = 0x400454CA
_TAP_WITHOUT_HEADER = 0x1002


def _open_tap(name: str) -> int:
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH", name.encode(), _TAP_WITHOUT_HEADER))
    return tap


def main() -> None:
    delay = float(sys.argv[2])
    other_end: dict[int, int] = {}
    for number in range(1, int(sys.argv[1]) + 1):
        near, far = _open_tap(f"near{number}"), _open_tap(f"far{number}")
        other_end |= {near: far, far: near}
    print("ready", flush=True)
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        for tap in select.select(list(other_end), [], [], max(0, held[0][0] - time.monotonic()) if held else None)[0]:
            held.append((time.monotonic() + delay, other_end[tap], os.read(tap, 65536)))
        while held and held[0][0] <= time.monotonic():
            _, tap, frame = held.popleft()
            with contextlib.suppress(OSError):  # That end is down.
                os.write(tap, frame)


if __name__ == "__main__":
    main()
