"""The own modules of plain Dask scripts, on the head and on every worker.

Dask's tasks share a process, so one name can stand for only one module at a time.
"""

import importlib.util
import shutil
from dataclasses import dataclass, field

from distributed import Scheduler, Worker, WorkerPlugin

from gpugrid.data.blobs import Blob
from gpugrid.protocol.messages import KEY
from gpugrid.runtime.context import own_bytes
from gpugrid.runtime.modules import ModuleFinder, Modules
from gpugrid.scheduler_plugins.dask_compat import patches


class ModulePlugin(WorkerPlugin):
    """Makes one module importable in a process, unless one of that name is installed there."""

    def __init__(self, module: str, place: str, archive: Blob) -> None:
        self.name, self.archive = f"{KEY}-module-{module}", archive
        self._module, self._place = module, place
        self._finder: ModuleFinder | None = None

    def setup(self, worker: Worker | None) -> None:
        if not importlib.util.find_spec(self._module):
            modules = Modules({self._module: self._place}, self.archive)
            self._finder = ModuleFinder(modules, own_bytes)
            self._finder.install()

    def teardown(self, worker: Worker | None) -> None:
        if finder := self._finder:
            finder.uninstall()
            shutil.rmtree(str(finder.folder), ignore_errors=True)


@dataclass
class _Installed:
    plugin: ModulePlugin
    clients: set[str] = field(default_factory=set)


class ScriptModules:
    """Keeps each module for as long as a client that sent it is connected."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._installed: dict[str, _Installed] = {}
        scheduler.handlers[f"{KEY}_module"] = self._add

    async def _add(self, client: str, module: str, place: str, archive: bytes) -> str:
        """Returns why the module is refused, or nothing."""
        plugin, held = ModulePlugin(module, place, Blob.of(archive)), self._installed.get(module)
        if held and held.plugin.archive == plugin.archive:
            held.clients.add(client)
        elif held and (held.clients - {client}) & self._scheduler.clients.keys():
            return (
                f"another client is using a different module {module!r}, and Dask's tasks share"
                " a process; rename yours, wait, or use Grid.map"
            )
        else:
            if held:
                held.plugin.teardown(None)
            self._installed[module] = _Installed(plugin, {client})
            told = patches.tell_workers(self._scheduler, plugin)
            plugin.setup(None)
            await told
        return ""

    def drop_unused(self) -> None:
        clients = self._scheduler.clients
        if clients["fire-and-forget"].wants_what:  # tasks that have outlived their client
            return
        for module, held in list(self._installed.items()):
            held.clients &= clients.keys()
            if not held.clients:
                del self._installed[module]
                held.plugin.teardown(None)
                patches.withdraw_plugin(self._scheduler, held.plugin.name)
