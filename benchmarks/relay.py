"""A long cable, for kernels without netem: it makes two TAP devices, and holds each frame between them for a while."""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


def main() -> None:
    delay = float(sys.argv[1])
    taps = [os.open("/dev/net/tun", os.O_RDWR) for _ in range(2)]
    for number, tap in enumerate(taps):
        fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH", b"tap%d" % number, _TAP_WITHOUT_HEADER))
    print("ready", flush=True)
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        for tap in select.select(taps, [], [], max(0, held[0][0] - time.monotonic()) if held else None)[0]:
            held.append((time.monotonic() + delay, taps[tap == taps[0]], os.read(tap, 65536)))
        while held and held[0][0] <= time.monotonic():
            try:
                os.write(*held.popleft()[1:])
            except OSError:  # That end is not up yet.
                continue


if __name__ == "__main__":
    main()
