"""Builds one environment from its recipe, on a lender."""

import contextlib
import os
import platform
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet

from gpugrid.environments import NotBuilt, uv
from gpugrid.environments.recipe import Pin, Recipe

_POLL_S = 0.1
_PACKAGE_ROOT = str(Path(__file__).parents[2])
_SCRIPT = """#!/usr/bin/env python
import pkgutil, sys
sys.exit(pkgutil.resolve_name({!r})())
"""


def missing(recipe: Recipe) -> list[Pin]:
    """The pins to install. What an environment inherits at the right version needs no copy."""
    if not recipe.inherits:
        return list(recipe.pins)
    applying = (pin for pin in recipe.pins if not pin.marker or Marker(pin.marker).evaluate())
    return [pin for pin in applying if pin.url or pin.travels or not _is_installed(pin)]


def _is_installed(pin: Pin) -> bool:
    try:
        return SpecifierSet(f"=={pin.version}").contains(metadata.version(pin.name), True)
    except metadata.PackageNotFoundError:
        return False


def site_packages(environment: Path) -> Path:
    return next(environment.glob("lib/*/site-packages"))


@dataclass(frozen=True)
class Builder:
    """Runs uv with the lender's index and cache."""

    index: str | None
    cache: Path
    lock: int  # uv holds this too, in case it outlives us
    check: Callable[[], None]  # called often; raises to stop the build

    def build(self, recipe: Recipe, wheels: Path, target: Path) -> None:
        suits = SpecifierSet(recipe.python).contains(platform.python_version(), True)
        python = sys.executable if suits or recipe.inherits else recipe.python
        self._run(wheels, "venv", "--no-project", "--python", python, target)
        install = "pip", "install", "--python", target, "--no-deps", "--compile-bytecode"
        listed = wheels.with_name("requirements.txt")
        for travels, source in (False, ()), (True, ("--no-index", "--find-links", wheels)):
            if lines := [pin.requirement() for pin in missing(recipe) if pin.travels == travels]:
                listed.write_text("\n".join(lines), "utf-8")
                self._run(wheels, *install, "--link-mode=hardlink", "-r", listed, *source)
        for name, function in recipe.scripts.items():
            if not (script := target / "bin" / Path(name).name).exists():
                script.write_text(_SCRIPT.format(function.partition("[")[0].strip()), "utf-8")
                script.chmod(0o755)
        if recipe.inherits:
            folders = [path for path in site.getsitepackages() if path in sys.path]
            if site.ENABLE_USER_SITE:
                folders.insert(0, site.getusersitepackages())
            added = [f"import site; site.addsitedir({each!r})" for each in folders]
            text = "\n".join([_PACKAGE_ROOT, *added])
            (site_packages(target) / "lender.pth").write_text(text, "utf-8")

    def _run(self, folder: Path, *arguments: object) -> None:
        with tempfile.TemporaryFile("w+", errors="replace") as said:
            process = subprocess.Popen(
                uv.command(*arguments),
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
                cwd=folder,
                env=uv.variables(self.index, {"UV_CACHE_DIR": str(self.cache)}),
                pass_fds=[self.lock],
                process_group=0,
            )
            try:
                while process.poll() is None:
                    self.check()
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_S)
            finally:
                if process.returncode is None:  # not yet reaped, so the group is still ours
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()
            if process.returncode:
                said.seek(0)
                error = NotBuilt(f"could not build the environment: {uv.complaint(said.read())}")
                error.quotes_user = True
                raise error
