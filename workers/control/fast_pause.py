"""Where the agent listens, and the quickest way to make it evict.

`gpugrid pause` loads this first. Even `socket`, `json` and `pathlib` would delay the eviction by
tens of milliseconds, so it does without them.
"""

import _socket
import os

SYSTEM_FOLDER = "/var/lib/gpugrid-agent"
SOCKET = "agent.sock"
_HOLD = b'{"version": 1, "op": "hold"}\n'


def usual_folder() -> str:
    if os.path.isdir(SYSTEM_FOLDER):
        return SYSTEM_FOLDER
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(home, "gpugrid-agent")


def hold(state: str | None) -> _socket.socket:
    """Keeps the agent from lending until the socket is closed. It neither waits nor fails.

    Reading the settings would take too long, so without `state` the folder is a guess.
    """
    sock = _socket.socket(_socket.AF_UNIX)
    sock.setblocking(False)
    folder = state or os.environ.get("GPUGRID_STATE") or usual_folder()
    try:
        sock.connect(os.path.join(folder, SOCKET))
        sock.send(_HOLD)
    except OSError:  # the full request follows, and reports it
        pass
    return sock
