"""All that the worker's side does beyond Dask's public interface."""

from collections import deque
from typing import Any

from distributed import Worker


class GridWorker(Worker):
    """Dask's worker, without its HTTP port and its log of messages."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # This log would keep the data of the last thousand messages alive.
        self.batched_stream.recent_message_log = deque(maxlen=0)

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Open no HTTP port: it would show the logs to anyone, even with TLS on."""
