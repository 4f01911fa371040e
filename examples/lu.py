"""Blocked LU factorisation, with partial pivoting, of many matrices.

python examples/lu.py [--size 2048] [--count 4]
"""

import argparse

import numpy as np

from gpugrid import Grid

BLOCK = 64


def factorise(a):
    """L and U in one matrix, and the order of its rows. NumPy hands CuPy's arrays on to CuPy."""
    n = len(a)
    rows, numbers = np.arange(n, like=a), np.arange(n, like=a)
    for start in range(0, n, BLOCK):
        end = min(start + BLOCK, n)
        for k in range(start, end):
            # The pivot stays on the device, so the host never waits for it.
            pair = np.stack([numbers[k], k + abs(a[k:, k]).argmax()])
            a[pair], rows[pair] = a[pair[::-1]], rows[pair[::-1]]
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 : end] -= a[k + 1 :, k, None] * a[k, k + 1 : end]
        if end < n:
            lower = np.tril(a[start:end, start:end], -1) + np.diag(np.ones_like(a[0, :BLOCK]))
            a[start:end, end:] = np.linalg.solve(lower, a[start:end, end:])
            a[end:, end:] -= a[end:, start:end] @ a[start:end, end:]
    return a, rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--count", type=int, default=4)
    options = parser.parse_args()
    random, n = np.random.default_rng(0), options.size
    matrices = [random.standard_normal((n, n)) for _ in range(options.count)]
    with Grid() as grid:
        for a, (lu, rows) in zip(matrices, grid.map(factorise, matrices), strict=True):
            product = (np.tril(lu, -1) + np.eye(n)) @ np.triu(lu)
            print(f"|LU - PA| / |A| = {np.linalg.norm(product - a[rows]) / np.linalg.norm(a):.1e}")


if __name__ == "__main__":
    main()
