"""The size of chunks and tasks. Never from timings, so that reruns cut in the same places."""

from gpugrid.client.executors.remote import Session
from gpugrid.units import GIB, MIB

SMALL_CHUNK_BYTES = 8 * MIB  # for data that travels with its task
LARGE_CHUNK_BYTES = 64 * MIB
_MOST_CHUNKS = 256


def auto_chunk_bytes(total_bytes: int) -> int:
    """For data that workers read and write in place.

    A chunk costs up to half a millisecond of Python, in which the link moves 20 MiB.
    """
    sixteenth = 1 << max(0, (total_bytes // 16).bit_length() - 1)
    return min(max(sixteenth, SMALL_CHUNK_BYTES), LARGE_CHUNK_BYTES)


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
