"""The command line: parse, call, print."""

import sys

from gpugrid.errors import GridError, printable

_INTERRUPTED = 130


def main() -> None:
    try:
        if sys.argv[1:2] == ["pause"] and _pause_if_plain(sys.argv[2:]):
            return
        from gpugrid.cli.app import run

        run()
    except GridError as error:
        print(f"gpugrid: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


def _pause_if_plain(args: list[str]) -> bool:
    """Handles ``[TIME] [--state DIR]``, as loading the parser takes longer than an eviction."""
    words, state = list(args), None
    if "--state" in words[:-1]:
        at = words.index("--state")
        state = words[at + 1]
        del words[at : at + 2]
    if len(words) > 1 or not all(word[:1].isdigit() for word in words):
        return False
    from gpugrid.workers.knock import knock

    held = knock(state)
    try:
        from pathlib import Path

        from gpugrid.cli import pause

        pause.run(words[0] if words else None, None, Path(state) if state else None)
    finally:
        held.close()
    return True
