"""`gpugrid pause` without Typer, which takes longer to import than an eviction may take."""

import sys
from pathlib import Path

from gpugrid.errors import InputError, printable


def pause_agent(time: str | None, config: Path | None, state: Path | None) -> None:
    from gpugrid.workers.control import client  # late: every command loads this module

    seconds, span = None, "until `gpugrid resume`"
    if time is not None:
        from gpugrid.units import format_time, parse_time

        seconds = parse_time(time)
        span = f"for {format_time(seconds)}"
    where = agent_folder(config, state)
    outcome = "The GPU is free." if client.pause(where, seconds) else f"No agent runs in {where}."
    print(printable(f"Paused {span}. {outcome}"), file=sys.stderr)


def agent_folder(config: Path | None, state: Path | None) -> Path:
    from gpugrid.workers.agent.state import state_folder

    if state is None:
        from gpugrid.config import load

        try:
            state = load(config).state
        except InputError as error:  # a typo in the settings must not stand in the owner's way
            if config:
                raise
            print(printable(f"gpugrid: {error}"), file=sys.stderr)
    return state_folder(state)
