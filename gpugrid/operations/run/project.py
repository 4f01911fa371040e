"""Chooses the files of the current folder that travel with a program."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from gpugrid.errors import InputError
from gpugrid.operations.run.patterns import matcher
from gpugrid.operations.run.sweep import RESULT_COLUMNS
from gpugrid.text import decode_text
from gpugrid.units import KIB

MOST_FILES = 100_000
_NEVER = {".git", ".hg", ".svn", "__pycache__"}
_KEY_NAMES = matcher(
    [
        *(".ssh", ".gnupg", ".aws", ".env", ".netrc", ".pypirc", ".git-credentials"),
        *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.pem", "*.key", "*.p12", "*.pfx"),
    ]
)
_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\\n|\s)+[\w+/]")
_LARGEST_KEY_BYTES = 32 * KIB

Rules = list[tuple[Path, GitIgnoreSpec]]  # each .gitignore with its folder, outermost first


@dataclass
class Project:
    """What travels, by the name that it has there, and what was left out for the user's safety."""

    files: dict[str, Path] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)  # that lead out of the folder


def gather(root: Path, but: Collection[Path]) -> Project:
    """`root` and `but` have no links in them."""
    if Path.home().resolve().is_relative_to(root):
        raise InputError(
            f"{root} is or holds your home folder, and the current folder travels with a program;"
            " run it from a folder of its own"
        )
    project = Project()
    _add(project, root, root, _rules_above(root), {*but}, (root,))
    return project


def is_environment(folder: Path) -> bool:
    return any(os.path.exists(folder / sign) for sign in ("pyvenv.cfg", "conda-meta"))


def all_below(path: Path, way: tuple[Path, ...] = ()) -> Iterator[Path]:
    """A file, or a folder with all that is in it. Links are followed, but not round in a circle."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in way:
        yield path
        for each in path.iterdir():
            yield from all_below(each, (*way, real))


def _add(
    project: Project, root: Path, folder: Path, rules: Rules, but: set[Path], way: tuple[Path, ...]
) -> None:
    """`way` holds the real folders that lead here: a link to one of them is not followed."""
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        name, is_folder = path.relative_to(root).as_posix(), path.is_dir()
        real = Path(os.path.realpath(path)) if path.is_symlink() else way[-1] / path.name
        if path.name in _NEVER or path in but or _is_ignored(path, is_folder, rules):
            continue
        if is_folder and (real in way or is_environment(path) or holds_results(path)):
            continue
        if not real.is_relative_to(root):
            project.links.append(name)
        elif _KEY_NAMES.match_file(path.name) or (path.is_file() and _holds_key(path)):
            project.keys.append(name)
        elif is_folder or path.is_file():
            project.files[name] = path
            if len(project.files) > MOST_FILES:
                raise InputError(
                    f"the current folder holds over {MOST_FILES:,} files, with {name};"
                    " name those that need not travel in .gitignore"
                )
            if is_folder:
                _add(project, root, path, rules, but, (*way, real))


def _rules_above(root: Path) -> Rules:
    """Those of the repository that `root` lies in, unless they would leave out all of it."""
    rules: Rules = []
    for folder in (root, *root.parents):
        if folder != root:
            rules[:0] = _rules_in(folder)
        if (folder / ".git").exists():
            return [] if _is_ignored(root, True, rules) else rules
    return []


def _rules_in(folder: Path) -> Rules:
    if not (file := folder / ".gitignore").is_file():
        return []
    try:
        lines = decode_text(file.read_bytes(), "replace").splitlines()
        return [(folder, matcher(lines))]
    except ValueError as error:
        raise InputError(f"{file}: {error}; mend that line") from None


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for folder, spec in reversed(rules):
        name = path.relative_to(folder).as_posix() + "/" * is_folder
        if (verdict := spec.check_file(name).include) is not None:
            return verdict
    return False


def _holds_key(file: Path) -> bool:
    return file.stat().st_size <= _LARGEST_KEY_BYTES and bool(_KEY.search(file.read_bytes()))


def holds_results(folder: Path) -> bool:
    """Whether an earlier job wrote it."""
    if not (table := folder / "tasks.csv").is_file():
        return False
    with open(table, "rb") as stream:
        return stream.readline(64 * KIB).rstrip().endswith(",".join(RESULT_COLUMNS).encode())
