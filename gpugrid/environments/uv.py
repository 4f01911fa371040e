"""Runs uv, the package manager that is installed with gpugrid."""

import os
import re
from collections.abc import Mapping

# These would point uv at another environment or Python than the one that we name.
_WITHHELD = ("VIRTUAL_ENV", "CONDA_PREFIX", "UV_PYTHON", "UV_PROJECT_ENVIRONMENT", "UV_PROJECT")
_MOST_CHARACTERS = 600


def command(*arguments: object) -> list[str]:
    from uv import find_uv_bin  # late: a job without packages needs no uv

    return [find_uv_bin(), "--quiet", "--color=never", *map(str, arguments)]


def variables(index: str | None, more: Mapping[str, str]) -> dict[str, str]:
    """uv's own settings stay in force, but for the index if gpugrid's settings name one."""
    kept = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    if index:
        kept.pop("UV_INDEX_URL", None)
        kept["UV_DEFAULT_INDEX"] = index
    return {**kept, "UV_PYTHON_DOWNLOADS": "never", **more}


def complaint(stderr: str) -> str:
    """What uv said, on one line, and without the passwords in any address."""
    text = re.sub(r"(?<=://)[^/@\s]+@", "", " ".join(stderr.split())).removeprefix("error: ")
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
