"""How many chunks one task covers. Never from timings, so that reruns cut in the same places."""

from gpugrid.client.session import Session
from gpugrid.units import GIB, MIB

_MOST_CHUNKS = 256


def chunks_per_task(session: Session, *, chunks: int, chunk_bytes: int, held_bytes: int) -> int:
    """`held_bytes` is what one chunk adds to a task's arguments and result."""
    if session.in_process:
        # Each task holds the GIL for a few milliseconds, which on a GPU is a hundred MiB.
        most_bytes = GIB if session.backend == "cuda" else 64 * MIB
        least_tasks, most_held = 4, 48 * MIB
    else:
        # Enough tasks to share among a pool, and little work to lose in an eviction.
        least_tasks, most_bytes, most_held = 16, 256 * MIB, 16 * MIB
    limits = -(-chunks // least_tasks), most_bytes // chunk_bytes, most_held // max(held_bytes, 1)
    return max(1, min(*limits, _MOST_CHUNKS))
