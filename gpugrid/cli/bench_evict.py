"""`gpugrid bench evict`."""

import sys
from typing import Annotated

import typer

from gpugrid.flags import Device, Json, print_json, say
from gpugrid.units import format_size

app = typer.Typer()


@app.command()
def evict(
    trials: Annotated[int, typer.Option(min=1, max=1000, help="Trials of each kind.")] = 20,
    device: Device = None,
    json: Json = False,
) -> None:
    """Time how fast the owner gets the GPU back. Keep your hands off the terminal meanwhile."""
    from gpugrid.bench.evict.run import run
    from gpugrid.config import load

    chosen = "cpu" if load(device=device).device == "cpu" else "gpu"
    found = run(chosen, trials, say if sys.stderr.isatty() else lambda _: None)
    if json:
        print_json(found)
        return
    print(f"{found['device']:<38}{'trials':>7}{'median':>10}{'p95':>10}")
    for row in found["timings"]:
        label, times = f"{row['what']}, {row['when']}", (row["median_s"], row["p95_s"])
        print(f"{label:<38}{len(row['seconds']):>7}" + "".join(f"{1e3 * t:7.0f} ms" for t in times))
    if chosen == "gpu":
        tried, failed = found["large_program_trials"], found["large_program_failures"]
        print(f"The large program got its VRAM {tried - failed} times out of {tried}.")
    agent = found["agent"]
    print(
        f"While the owner types, the agent and its sensors use {agent['percent_of_a_core']:.2f}% of"
        f" a core, {format_size(agent['rss_bytes'])} of memory"
        f" and {format_size(agent['vram_bytes'])} of VRAM."
    )
