"""Stands above a submitter's process, and ends its whole tree when it exits or is told to.

It is told on its standard input, which also ends when its parent dies.
"""

import gc
import json
import os
import sys
import threading

from gpugrid import platform
from gpugrid.platform import isolation, scratch


def main() -> None:
    sockets, folder, is_lent = json.loads(sys.argv.pop())
    orders = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":
        from gpugrid.platform import guard

        if not (tree := guard.Guard()).fork():
            for fd in sockets:
                os.close(fd)
            tree.wait(orders)
            tree.end()
            scratch.clean_up(folder)
            tree.exit_likewise()
        os.close(orders)
    else:  # the parent ends the tree itself
        threading.Thread(target=lambda: (os.read(orders, 1), os._exit(1)), daemon=True).start()
    if is_lent:
        os.environ[scratch.TASKS_VARIABLE] = _tasks_folder(folder)
        os.environ["TMPDIR"] = scratch.short_path(folder)
        scratch.record_shared_memory(folder)
    gc.disable()  # while its modules load, which saves a tenth of that time
    from gpugrid.runtime import child_main  # late, so that the reaper stays small

    child_main.main(sockets, folder, is_lent)


def _tasks_folder(folder: str) -> str:
    """The same on every desk, unless one keeps its files elsewhere and may mount nothing."""
    if isolation.INSIDE in os.environ:
        return scratch.MEMORY
    base = os.path.dirname(os.path.dirname(folder))
    if sys.platform == "linux" and base != scratch.MEMORY and os.access(scratch.MEMORY, os.W_OK):
        return scratch.MEMORY if platform.mounts.make_own() else base
    return base
