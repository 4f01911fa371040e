"""An owner's program at its most hurried: it asks the driver for its VRAM, once, right away.

Given a line on standard input, it prints the seconds that it took and CUDA's status.
"""

import ctypes
import sys
import time


def main() -> None:
    driver = ctypes.CDLL("libcuda.so.1")
    print(flush=True)
    size_bytes = int(sys.stdin.readline())
    context, memory = ctypes.c_void_p(), ctypes.c_void_p()
    began_at = time.monotonic()
    status = (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxSetCurrent(context)
        or driver.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(size_bytes))
    )
    print(time.monotonic() - began_at, status, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
