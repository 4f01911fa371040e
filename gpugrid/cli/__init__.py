"""The command line: parse, call, print."""

import sys

from gpugrid.errors import GridError, printable

_INTERRUPTED = 130


def main() -> None:
    try:
        # Loading the option parser would take longer than the whole eviction.
        if sys.argv[1:2] == ["pause"]:
            from gpugrid.cli.pause import run_if_plain

            if run_if_plain(sys.argv[2:]):
                return
        from gpugrid.cli.app import run

        run()
    except GridError as error:
        print(f"gpugrid: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
