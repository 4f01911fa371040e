"""2D/3D rigid registration: find the pose of a volume from one X-ray image of it.

A pose is three angles in degrees, then three shifts in voxels. A search over many poses finds
the neighbourhood, and Gauss-Newton steps finish.

python examples/registration.py [--size 64] [--poses 200]
"""

import argparse

import numpy as np
from scipy.spatial.transform import Rotation

from gpugrid import Grid

TRUE_POSE = np.array([11.0, -7.0, 16.0, 1.5, -2.0, 1.0])


def make_volume(n):
    """Two dozen soft blobs."""
    random, points = np.random.default_rng(1), np.indices((n, n, n), np.float32).T / n
    blobs = zip(random.uniform(0.25, 0.75, (24, 3)), random.uniform(0.04, 0.08, 24), strict=True)
    return sum(np.exp(-((points - at) ** 2).sum(-1) / r**2) for at, r in blobs).astype(np.float32)


def make_rays(n):
    """Points along the rays from a source, two volumes away, to each pixel."""
    z, y, x = np.indices((n, n, n), np.float32) - (n - 1) / 2
    spread = 1 + z / (2 * n)
    return np.stack([z, y * spread, x * spread])


def render(pose, volume, rays):
    """The pose is a list of numbers, so it stays on the host."""
    if isinstance(volume, np.ndarray):
        from scipy.ndimage import map_coordinates
    else:
        from cupyx.scipy.ndimage import map_coordinates
    turn = Rotation.from_euler("xyz", pose[:3], degrees=True).as_matrix().tolist()
    centre = (len(volume) - 1) / 2
    points = [
        a * rays[0] + b * rays[1] + c * rays[2] + (centre + shift)
        for (a, b, c), shift in zip(turn, pose[3:], strict=True)
    ]
    return map_coordinates(volume, np.stack(points), order=1).sum(axis=0)


def mismatch(pose, volume, rays, target):
    return ((render(pose, volume, rays) - target) ** 2).mean()


def register(grid, scene, target, poses):
    guesses = np.random.default_rng(2).uniform(-1, 1, (poses, 6)) * [25, 25, 25, 3, 3, 3]
    errors = grid.map(mismatch, guesses.tolist(), shared={**scene, "target": target})
    pose = guesses[np.argmin(list(errors))]
    for _ in range(20):
        nearby = np.vstack([pose, pose + 0.1 * np.eye(6)])
        image, *moved = grid.map(render, nearby.tolist(), shared=scene)
        slopes = np.stack([(other - image).ravel() / 0.1 for other in moved], axis=1)
        step = np.linalg.lstsq(slopes, (target - image).ravel())[0]
        pose = pose + step
        if abs(step).max() < 1e-3:
            break
    return pose


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64, help="voxels along an edge")
    parser.add_argument("--poses", type=int, default=200)
    options = parser.parse_args()
    scene = {"volume": make_volume(options.size), "rays": make_rays(options.size)}
    target = render(TRUE_POSE.tolist(), **scene)
    with Grid() as grid:
        pose = register(grid, scene, target, options.poses)
    print(f"true pose  {TRUE_POSE}\nfound pose {pose.round(2)}")
    print(f"largest error = {abs(pose - TRUE_POSE).max():.1e}")


if __name__ == "__main__":
    main()
