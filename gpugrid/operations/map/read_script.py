"""Reads FILE.py:FUNCTION. Nothing of it is run here, so this machine needs no CuPy."""

import ast
import os
import tokenize
from collections.abc import Iterator

from gpugrid.errors import InputError
from gpugrid.operations.map.script import Script


def read_script(target: str) -> Script:
    path, _, function = target.rpartition(":")
    if not path or not function.isidentifier():
        raise InputError(f"{target!r} names no function; write it like filters.py:smooth")
    folder, module = os.path.split(os.path.splitext(os.path.abspath(path))[0])
    sources: dict[str, tuple[str, str]] = {}
    wanted = [(module, path)]
    for name, file in wanted:
        if name not in sources:
            text, tree = _read(file)
            sources[name] = os.path.abspath(file), text
            neighbours = ((other, os.path.join(folder, f"{other}.py")) for other in _imports(tree))
            wanted += [(other, at) for other, at in neighbours if os.path.isfile(at)]
    return Script(module, function, sources)


def _read(path: str) -> tuple[str, ast.Module]:
    try:
        with tokenize.open(path) as stream:
            text = stream.read()
        return text, ast.parse(text, path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; check the path") from None
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise InputError(f"{path}{line}: {error.msg}; mend it") from None
    except ValueError:
        raise InputError(f"{path} is not Python source; save it as UTF-8 text") from None


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
