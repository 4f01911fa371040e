"""An ordinary PyTorch script, which knows nothing of gpugrid. From this folder:

gpugrid submit run --param lr=0.1,0.01 --param seed=1,2,3 --checkpoint '*.pt' -o results \\
    -- python train.py --lr {lr} --seed {seed}

It uses the lenders' PyTorch. Add `--with torch` where they have none.
"""

import argparse
import os

import torch
from torch import nn

CHECKPOINT = "state.pt"


def spirals(count, device):
    """Two spirals that wind round each other, and which one each point is on."""
    turn, label = torch.rand(count).sqrt() * 7, torch.randint(2, (count,))
    angle = turn + torch.pi * label
    points = turn[:, None] * torch.stack([angle.cos(), angle.sin()], 1) / 3
    return (points + 0.05 * torch.randn(count, 2)).to(device), label.to(device)


def main():
    parser = argparse.ArgumentParser(description="Learns to tell two spirals apart.")
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)  # more would only slow so small a model
    torch.manual_seed(args.seed)
    points, labels = spirals(4096, device)
    layers = nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    model = nn.Sequential(*layers).to(device)
    optimizer, done = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9), 0
    if os.path.exists(CHECKPOINT):
        state = torch.load(CHECKPOINT, map_location=device)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["epochs"]

    for epoch in range(done, args.epochs):
        for x, y in zip(points.split(128), labels.split(128), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state | {"epochs": epoch + 1}, CHECKPOINT)

    points, labels = spirals(1024, device)
    accuracy = (model(points).argmax(1) == labels).float().mean()
    print(f"lr {args.lr}, seed {args.seed}, on {device}: accuracy = {accuracy:.3f}")


if __name__ == "__main__":
    main()
