"""Chooses the version of every package, once, on the submitter's machine."""

import logging
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.markers import Marker
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from gpugrid.data.archive import check_size
from gpugrid.environments import recipe, sources, uv
from gpugrid.environments.recipe import Pin, Recipe
from gpugrid.environments.sources import PackageList
from gpugrid.errors import InputError
from gpugrid.units import MIB

log = logging.getLogger("gpugrid.client")

OWN_PACKAGE = "gpugrid"  # always the lender's own, and never one from an index
MOST_WHEEL_BYTES = 512 * MIB
_OUR_PYTHON = "{}.{}".format(*sys.version_info)
_PYTHONS = [f"3.{minor}" for minor in (*range(11, 20), 10, 9, 8)]  # a worker's own come first
_REPEATABLE_BUILD = {"SOURCE_DATE_EPOCH": "315532800"}  # so that equal code gives an equal wheel


def for_program(
    listed: PackageList | None, packages: Sequence[str], folder: Path, index: str | None
) -> bytes | None:
    """A packed recipe, or None if the lender's own Python serves.

    A list of packages is complete by itself. Without one, `packages` add to the lender's.
    """
    if not listed and not packages:
        return None
    wanted = [*(listed.direct if listed else ()), *sources.named(list(packages))]
    inherits = not listed or any(each.name == OWN_PACKAGE for each in wanted)
    try:
        suits = SpecifierSet(listed.python if listed else "")
    except InvalidSpecifier as error:
        raise InputError(f"requires-python: {error}; write it like >=3.11") from None
    # Versions that suit the oldest Python suit every lender, so that one is tried first.
    pythons = [each for each in _PYTHONS if f"{each}.0" in suits or f"{each}.99" in suits]
    tried = dict.fromkeys([*pythons[:1], *({_OUR_PYTHON} & {*pythons})] or [_OUR_PYTHON])
    with tempfile.TemporaryDirectory() as scratch:
        resolver = _Resolver(listed, packages, folder, index, Path(scratch))
        return resolver.resolve([(python, []) for python in tried], inherits)


def for_functions(
    listed: PackageList | None,
    packages: Sequence[str],
    folder: Path,
    index: str | None,
    is_implied: bool = False,  # no one asked for `listed`; it was found
    is_local: bool = False,
) -> bytes | None:
    """As `for_program`, for functions, which also keep the lender's own packages.

    Values cross between the two sides as pickles, so the caller's own versions are preferred.
    """
    if listed and listed.project == OWN_PACKAGE:
        listed = None
    if not listed and not packages:
        return None
    installed: dict[str, str] = {
        canonicalize_name(d.name): d.version for d in metadata.distributions() if d.name
    }
    # If the caller has all that a list names, the lenders may have it too.
    optional = is_implied and listed and _satisfies(installed, listed)
    if optional and is_local:
        return None
    for each in (*(listed.direct if listed else ()), *sources.named(list(packages))):
        if each.url or not each.specifier.contains(installed.get(each.name, "0"), True):
            installed.pop(each.name, None)
    ours = [f"{name}=={version.partition('+')[0]}" for name, version in installed.items()]
    with tempfile.TemporaryDirectory() as scratch:
        resolver = _Resolver(listed, packages, folder, index, Path(scratch))
        try:
            packed = resolver.resolve([(_OUR_PYTHON, ours), (_OUR_PYTHON, [])], inherits=True)
            _check_numpy(resolver.pins)
            return packed
        except InputError as error:
            if not optional:
                raise
            log.warning("using the lenders' own packages: %s", error)
            return None


def _check_numpy(pins: Sequence[Pin]) -> None:
    """NumPy cannot load the arrays that a later major version has pickled."""
    ours = metadata.version("numpy")
    for pin in pins:
        applies = pin.name == "numpy" and (not pin.marker or Marker(pin.marker).evaluate())
        if applies and pin.version and Version(pin.version).major < Version(ours).major:
            raise InputError(
                f"the packages need NumPy {pin.version}, which cannot load the arrays of NumPy"
                f" {ours} here; allow a later one, pass --environment none, or run a script with"
                " `gpugrid submit run`"
            )


def _satisfies(versions: dict[Any, str], listed: PackageList) -> bool:
    """Whether `versions` hold all that the list names."""
    return all(
        each.name in versions and each.specifier.contains(versions[each.name], prereleases=True)
        for each in listed.direct
        if not each.marker or each.marker.evaluate()
    )


@dataclass
class _Resolver:
    listed: PackageList | None
    packages: Sequence[str]
    folder: Path
    index: str | None
    scratch: Path
    wheels: list[Path] = field(default_factory=list)  # that no index has, so they travel
    pins: tuple[Pin, ...] = ()  # once it has resolved

    def resolve(self, tries: list[tuple[str, list[str]]], inherits: bool) -> bytes | None:
        """Each of `tries` is an oldest Python and some constraints. The first to work is kept."""
        listed = self.listed
        if listed and listed.lock and not self.packages:
            locked = self._export(listed, "--format=pylock.toml")
            base = listed.file.parent
        else:
            locked, base = self._compile(tries), self.folder
        found = (self._pin(each, base) for each in tomllib.loads(locked).get("packages", []))
        pins = self.pins = tuple(filter(None, found))
        if listed and listed.lock:
            _check_lock(listed, pins)
        python, scripts = (listed.python, listed.scripts) if listed else ("", {})
        if not pins and not scripts:
            return None
        files = {each.name: each for each in self.wheels}
        check_size(files, MOST_WHEEL_BYTES, "the set of local packages", "put them on an index")
        return recipe.pack(Recipe(pins, python, inherits, scripts), self.wheels, self.scratch)

    def _export(self, listed: PackageList, *options: str) -> str:
        is_script = listed.file.suffix == ".py"
        which = ("--script", listed.file) if is_script else ("--no-emit-project",)
        arguments = "export", "--frozen", *which, f"--prune={OWN_PACKAGE}", *options
        return self._run(*arguments, folder=listed.file.parent)

    def _compile(self, tries: list[tuple[str, list[str]]]) -> str:
        lines, files = list(self.packages), []
        if (listed := self.listed) and listed.lock:
            lines += self._export(listed, "--no-hashes").splitlines()
        elif listed:
            files.append(listed.file)
        (excluded := self.scratch / "excluded.txt").write_text(OWN_PACKAGE)
        constraints = self.scratch / "constraints.txt"
        options = "--universal", "--fork-strategy=fewest", "--format=pylock.toml"
        for python, preferred in tries:
            constraints.write_text("\n".join(preferred))
            try:
                return self._run(
                    *("pip", "compile", *files, "-", *options, "--excludes", excluded),
                    *("--python", sys.executable, "--python-version", python, "-c", constraints),
                    stdin="\n".join(lines),
                )
            except InputError as error:
                failure = error
        raise failure

    def _run(self, *arguments: object, stdin: str = "", folder: Path | None = None) -> str:
        done = subprocess.run(
            uv.command(*arguments),
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            cwd=folder or self.folder,
            env=uv.variables(self.index, _REPEATABLE_BUILD),
        )
        if done.returncode:
            what = self.listed.file.name if self.listed else ", ".join(self.packages)
            error = InputError(f"cannot resolve {what}: {uv.complaint(done.stderr)}")
            error.quotes_user = True
            raise error
        return done.stdout

    def _pin(self, entry: dict[str, Any], base: Path) -> Pin | None:
        """One entry of a pylock.toml. None for the project itself, which travels as it is."""
        name, version, marker = entry["name"], entry.get("version"), entry.get("marker")
        if vcs := entry.get("vcs"):
            url = f"{vcs['type']}+{vcs['url']}@{vcs['commit-id']}{_subdirectory(vcs)}"
            return Pin(name, None, marker, url=url)
        if directory := entry.get("directory"):
            source = Path(base, directory["path"]).resolve()
            return None if source == self.folder.resolve() else self._build(name, marker, source)
        if single := entry.get("archive"):
            if not (path := _local(single, base)):
                url = single["url"] + _subdirectory(single)
                return Pin(name, None, marker, _hashes([single]), url)
            if path.suffix != ".whl":
                return self._build(name, marker, path)
        files = [*entry.get("wheels", []), *filter(None, [single, entry.get("sdist")])]
        paths = filter(None, (_local(each, base) for each in files))
        own = [each for each in paths if single or each.is_relative_to(self.folder.resolve())]
        self.wheels += own
        return Pin(name, version, marker, _hashes(files), travels=bool(own))

    def _build(self, name: str, marker: str | None, source: Path) -> Pin:
        built = Path(tempfile.mkdtemp(dir=self.scratch))
        self._run("build", "--wheel", "--python", sys.executable, "--out-dir", built, source)
        self.wheels.append(wheel := next(built.glob("*.whl")))
        return Pin(name, str(parse_wheel_filename(wheel.name)[1]), marker, travels=True)


def _check_lock(listed: PackageList, pins: Sequence[Pin]) -> None:
    """`uv export --locked` would also object to a lock that was made from another index."""
    for wanted in listed.direct:
        versions = [pin.version for pin in pins if pin.name == wanted.name]
        is_met = any(not each or wanted.specifier.contains(each, True) for each in versions)
        if not is_met and not wanted.marker and wanted.name != OWN_PACKAGE:
            raise InputError(f"{listed.lock} is out of date: it lacks {wanted}; run `uv lock`")


def _local(file: dict[str, Any], base: Path) -> Path | None:
    if "path" in file:
        return Path(base, file["path"]).resolve()
    url = urlsplit(file["url"])
    return Path(url2pathname(url.path)).resolve() if url.scheme == "file" else None


def _hashes(files: list[dict[str, Any]]) -> tuple[str, ...]:
    """Of all a package's files, or of none: uv refuses a file that is not among some."""
    digests = [each.get("hashes", {}).get("sha256") for each in files]
    return tuple(f"sha256:{each}" for each in digests) if all(digests) else ()


def _subdirectory(source: dict[str, Any]) -> str:
    return f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
