"""A plain Dask client and dask.array on the grid. gpugrid only supplies the certificate.

python examples/plain_dask.py ADDRESS [--require 'vram >= 8GiB']
"""

import argparse

import dask
import dask.array as da
import numpy as np

import gpugrid


def power_spectra(block):
    try:
        import cupy

        rows = cupy.asarray(block)
    except (ImportError, RuntimeError):  # a worker that lends its CPU
        return abs(np.fft.rfft(block)) ** 2
    return (abs(cupy.fft.rfft(rows)) ** 2).get()  # NumPy again, which any machine can unpickle


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address", help="the scheduler's")
    parser.add_argument("--require", help="what a worker must have")
    options = parser.parse_args()
    with gpugrid.dask_client(options.address) as client:  # a distributed.Client
        print("squares:", client.gather(client.map(pow, range(5), [2] * 5)))

        noise = da.random.default_rng(0).standard_normal((4096, 1024), chunks=(512, 1024))
        signal = noise + np.sin(2 * np.pi * 100 * np.arange(1024) / 1024)
        spectra = signal.map_blocks(power_spectra, chunks=(512, 513), meta=np.empty((0, 0)))
        # Around compute(): Dask's optimiser drops annotations made while a graph is built.
        with dask.annotate(gpugrid={"require": options.require}):
            print("strongest bin:", spectra.mean(axis=0).argmax().compute())


if __name__ == "__main__":
    main()
