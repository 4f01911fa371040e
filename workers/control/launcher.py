"""The script that `gpugrid install` puts on the path."""

import os
import shlex
import sys
from pathlib import Path

from gpugrid import errors

HEADER = "#!/bin/sh\n# Written by `gpugrid install`.\n"
_MAIN = "from gpugrid.cli import main; main()"  # quicker than -m, which has imports of its own


def launcher_script() -> str:
    """`pause` starts with -S, so that other packages' start-up hooks cannot delay an eviction."""
    python, home = os.path.abspath(sys.executable), str(Path(errors.__file__).parents[1])
    bare = [python, "-S", "-P", "-c", f"import sys; sys.path.append({home!r}); {_MAIN}"]
    usual = [python, "-P", "-c", _MAIN]
    return (
        f'{HEADER}[ "$1" != pause ] || exec {shlex.join(bare)} "$@"\n'
        f'exec {shlex.join(usual)} "$@"\n'
    )
