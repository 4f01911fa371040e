"""Trains small PyTorch models on the grid, one for each seed, through any number of evictions.

The saved state holds all that decides the next step: the weights, the optimiser and the random
generator. So a run that was evicted ends with the very same weights as a calm one.
"""

import argparse
import hashlib

import torch

import gpugrid


def train(seed, steps):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)  # a sum's last bits would depend on each desktop's cores
    torch.manual_seed(seed)
    layers = torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers).to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    batches, first, loss = torch.Generator().manual_seed(seed), 0, None
    if saved := gpugrid.restore():
        model.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])
        batches.set_state(saved["batches"])
        first, loss = saved["steps"], saved["loss"]
        print(f"going on from step {first}")
    for step in range(first, steps):
        points = (4 * torch.rand(256, 2, generator=batches) - 2).to(device)
        loss = (model(points)[:, 0] - points[:, 0].sin() * points[:, 1].cos()).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        state = {"model": model.state_dict(), "optimiser": optimiser.state_dict()}
        gpugrid.checkpoint(
            state | {"batches": batches.get_state(), "steps": step + 1, "loss": loss}
        )
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach(), loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--scheduler")
    parser.add_argument("--device")
    options = parser.parse_args()
    with gpugrid.Grid(options.scheduler, device=options.device, isolate=True) as grid:
        results = grid.map(train, range(options.seeds), shared={"steps": options.steps})
        for seed, (weights, loss) in enumerate(results):
            digest = hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]
            print(f"seed {seed}: loss {loss:.2e}, weights {digest}")


if __name__ == "__main__":
    main()
