"""The agent's folder, and the pause that it keeps across restarts."""

import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any

from gpugrid.errors import InputError
from gpugrid.workers.control import fast_pause as knock

SYSTEM_FOLDER = Path(knock.SYSTEM_FOLDER)
VERSION = 1
_PAUSE = "pause.json"


def folder(chosen: Path | None) -> Path:
    return chosen.absolute() if chosen else Path(knock.usual_folder())


def read(file: Path) -> dict[str, Any]:
    """Raises OSError, or ValueError if it is damaged or from a newer gpugrid."""
    record = json.loads(file.read_bytes())
    if not isinstance(record, dict) or record.get("version") != VERSION:
        raise ValueError(f"{file} is not of version {VERSION}")
    return record


def write(file: Path, **record: object) -> None:
    """The file appears whole or not at all."""
    draft = file.with_name(f".{file.name}.{os.urandom(4).hex()}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "x") as stream:
            os.fchmod(stream.fileno(), 0o644)
            json.dump({"version": VERSION, **record}, stream, indent=1)
        draft.replace(file)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise unusable(file.parent, error) from None


def unusable(state: Path, error: OSError) -> InputError:
    return InputError(f"cannot write to {state}: {error.strerror}; use sudo, or another --state")


def paused_until(state: Path) -> float | None:
    """Unix time; infinite until resumed; None when not paused."""
    try:
        record = read(state / _PAUSE)
        return float(record["until"] or math.inf) if record["paused"] else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError):
        return math.inf  # in doubt, the owner keeps the machine


def save_pause(state: Path, until: float | None) -> None:
    write(state / _PAUSE, paused=until is not None, until=None if until == math.inf else until)
