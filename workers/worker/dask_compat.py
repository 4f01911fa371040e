"""All that the worker's side does beyond Dask's public interface."""

import shutil
import sys
from collections import deque
from typing import Any

from distributed import Worker


class GridWorker(Worker):
    """Dask's worker, without its HTTP port and its log of messages."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # In-process messages hold the caller's arrays, which this log would keep alive.
        self.batched_stream.recent_message_log = deque(maxlen=0)

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Open no HTTP port: it would show the logs to anyone, even with TLS on."""

    def embed(self, scratch: str) -> None:
        """Send messages at once, and keep no folder, which a killed caller would leave behind."""
        sys.path.remove(self.local_directory)
        shutil.rmtree(scratch)
        self.batched_stream.interval = 0
