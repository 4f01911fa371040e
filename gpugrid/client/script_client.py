"""The client that `dask_client` gives: Dask's own, which also sends the user's modules."""

import contextlib
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
from distributed import Client

from gpugrid.client.own_modules import OwnModules
from gpugrid.errors import InputError


class ScriptClient(Client):
    """Before each call that carries code, sends the modules of the user's own that it needs."""

    def __init__(self, *args: Any, code_limit_bytes: int, **options: Any) -> None:
        self._code_limit_bytes = code_limit_bytes
        self._sent: tuple[object, dict[str, str]] = None, {}  # over this connection, by name
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]

    def _graph_to_futures(self, expr: Any, *args: Any, **options: Any) -> Any:
        self._send_modules(expr)
        return super()._graph_to_futures(expr, *args, **options)  # type: ignore[no-untyped-call]

    def run(self, function: Any, *args: Any, **options: Any) -> Any:
        self._send_modules((function, args, options))
        return super().run(function, *args, **options)

    def scatter(self, data: Any, *args: Any, **options: Any) -> Any:
        self._send_modules(data)
        return super().scatter(data, *args, **options)  # type: ignore[no-untyped-call]

    def _send_modules(self, value: Any) -> None:
        if self.asynchronous or self.status != "running":
            return
        scanner = _Scanner()
        with contextlib.suppress(Exception):  # Dask will say what does not pickle
            scanner.dump(value)
        if self._sent[0] is not self.scheduler_comm:
            self._sent = self.scheduler_comm, {}
        own, sent = scanner.own, self._sent[1]
        own.check_size(self._code_limit_bytes)
        for name, place in own.places.items():
            if sent.get(name) != (archive := own.archive(name)).name:
                assert archive.data is not None and self.scheduler
                request = {"module": name, "place": place, "archive": archive.data.tobytes()}
                ask = partial(self.scheduler.gpugrid_module, client=self.id, **request)
                if refusal := self.sync(ask):  # type: ignore[no-untyped-call]
                    raise InputError(refusal)
                sent[name] = archive.name


class _Scanner(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles into nothing, to see which modules a value refers to."""

    def __init__(self) -> None:
        super().__init__(self, protocol=5, buffer_callback=lambda buffer: None)
        self.own = OwnModules()

    def write(self, data: object) -> None:
        pass

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self.own.add(value.__name__)
        elif callable(value) and isinstance(module := getattr(value, "__module__", 0), str):
            self.own.add(module)
            if module == "__main__" and isinstance(value, FunctionType):
                self.own.add_imports(value.__code__)
        return super().reducer_override(value)
