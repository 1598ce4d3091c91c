#!/usr/bin/env python3
"""Four processes each fill their part of one shared block."""

import zlib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.shared_memory import SharedMemory

PART = 25 * 2**20


def fill(name, number):
    block = SharedMemory(name)
    block.buf[number * PART : (number + 1) * PART] = bytes([number + 1]) * PART
    block.close()


if __name__ == "__main__":
    block = SharedMemory(create=True, size=4 * PART)
    try:
        with ProcessPoolExecutor(4) as workers:
            list(workers.map(fill, [block.name] * 4, range(4)))
        print(f"{block.size // 2**20} MiB, CRC {zlib.crc32(block.buf):08x}")
    finally:
        block.close()
        block.unlink()
