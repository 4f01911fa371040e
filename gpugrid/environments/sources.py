"""Finds the file in which a project or a script lists its packages."""

import logging
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from gpugrid.errors import InputError
from gpugrid.text import decode_text

log = logging.getLogger("gpugrid.client")

_INLINE = re.compile(r"(?m)^# /// script$\s((?:^#(?: .*)?$\s)+?)^# ///$")  # PEP 723


@dataclass(frozen=True)
class PackageList:
    """A script with inline metadata, a pyproject.toml or a requirements file."""

    file: Path
    direct: tuple[Requirement, ...]  # those that it lists by name
    lock: Path | None = None
    python: str = ""  # a version specifier
    scripts: dict[str, str] = field(default_factory=dict)
    project: str | None = None  # its own name


def find(choice: str | Path, folder: Path, script: Path | None) -> PackageList | None:
    """The list that `choice` names: a file, "none", or "auto" for the script's or the folder's."""
    if choice == "none":
        return None
    if choice != "auto":
        file = Path(folder, choice)
        if not file.is_file():
            raise InputError(f"--environment: no file {choice}; name one, or say auto or none")
        return _read(file.with_name("pyproject.toml") if file.name == "uv.lock" else file)
    script = script if script and script.suffix == ".py" else None
    files = script, folder / "pyproject.toml", folder / "requirements.txt"
    return next(filter(None, (_read(file) for file in files if file and file.is_file())), None)


def named(lines: list[str]) -> tuple[Requirement, ...]:
    """The requirements among `lines`. Paths, options and mistakes are left for uv to judge."""
    found = []
    for line in lines:
        try:
            requirement = Requirement(re.split(r"\s(?:#|--|\\)", line)[0])
        except InvalidRequirement:
            continue
        requirement.name = canonicalize_name(requirement.name)
        found.append(requirement)
    return tuple(found)


def _read(file: Path) -> PackageList | None:
    """None if it lists no packages."""
    try:
        text = decode_text(file.read_bytes(), "replace")
        if file.suffix == ".py":
            return _script(file, text)
        if file.suffix == ".toml":
            return _project(file, tomllib.loads(text))
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, TypeError, AttributeError) as error:
        raise InputError(f"{file}: {error}; mend it, or pass --environment none") from None
    return PackageList(file, named(text.splitlines()))


def _script(file: Path, text: str) -> PackageList | None:
    if not (block := _INLINE.search(text)):
        return None
    table = tomllib.loads("\n".join(line[2:] for line in block[1].splitlines()))
    return _listed(file, table, file.with_name(f"{file.name}.lock"))


def _project(file: Path, document: dict[str, Any]) -> PackageList | None:
    table, lock = document.get("project", {}), file.with_name("uv.lock")
    lists = table.get("dependencies") or "dependencies" in table.get("dynamic", ())
    is_only_list = not file.with_name("requirements.txt").exists()
    if lists or (table.get("scripts") and is_only_list) or lock.exists():
        return _listed(file, table, lock)
    if is_only_list and "dependencies" in document.get("tool", {}).get("poetry", {}):
        log.warning("%s: Poetry's own list is not read; export it to requirements.txt", file.name)
    return None


def _listed(file: Path, table: dict[str, Any], lock: Path) -> PackageList:
    return PackageList(
        file,
        named(table.get("dependencies", [])),
        lock if lock.is_file() else None,
        table.get("requires-python", ""),
        table.get("scripts", {}),
        table.get("name"),
    )
