"""All that the worker's side does beyond Dask's public interface."""

from collections import deque
from typing import Any

from distributed import Worker


class GridWorker(Worker):
    """Dask's worker, without its HTTP port and its log of messages."""

    def __init__(self, *args: Any, public_host: str | None, **kwargs: Any) -> None:
        self.public_host = public_host  # how others name this machine, if it listens everywhere
        super().__init__(*args, **kwargs)
        # This log would keep the data of the last thousand messages alive.
        self.batched_stream.recent_message_log = deque(maxlen=0)

    async def listen(self, *args: Any, **kwargs: Any) -> None:
        if self.public_host:
            kwargs["default_host"] = self.public_host
        await super().listen(*args, **kwargs)  # type: ignore[no-untyped-call]

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        """Open no HTTP port: it would show the logs to anyone, even with TLS on."""
