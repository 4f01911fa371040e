"""Conjugate gradients for many symmetric positive definite systems of unequal size.

python examples/conjugate_gradients.py [--size 2000] [--count 24]
"""

import argparse

import numpy as np

from gpugrid import Grid


def solve(a, b, tolerance):
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    squared = residual @ residual
    goal, steps = float(squared) * tolerance**2, 0
    while float(squared) > goal:
        if steps == 10 * len(b):
            raise ArithmeticError(f"no convergence in {steps} steps")
        product = a @ direction
        length = squared / (direction @ product)
        x += length * direction
        residual -= length * product
        squared, before = residual @ residual, squared
        direction = residual + squared / before * direction
        steps += 1
    return x, steps


def make_system(random, n):
    """Gaussian process regression on n random points."""
    points = np.sort(random.uniform(0, n / 10, n))
    covariance = np.exp(-abs(points[:, None] - points)) + 0.1 * np.eye(n)
    return covariance, np.sin(points) + 0.3 * random.standard_normal(n)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2000, help="of the largest system")
    parser.add_argument("--count", type=int, default=24)
    options = parser.parse_args()
    random = np.random.default_rng(0)
    sizes = random.integers(options.size // 4, options.size, options.count, endpoint=True)
    systems = [make_system(random, n) for n in sizes]
    with Grid() as grid:
        solutions = grid.map(solve, systems, shared={"tolerance": 1e-10})
        for (a, b), (x, steps) in zip(systems, solutions, strict=True):
            error = np.linalg.norm(a @ x - b) / np.linalg.norm(b)
            print(f"{len(b):5} unknowns, {steps:3} steps, |Ax - b| / |b| = {error:.1e}")


if __name__ == "__main__":
    main()
