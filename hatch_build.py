"""Compiles the pipeline's copiers into the wheel, or into the checkout for an editable install."""

import os
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "gpugrid/pipeline/libcopiers.so"


def compile_copiers(target):
    source = Path(__file__).parent / "gpugrid/pipeline/copiers.c"
    compiler = shlex.split(os.environ.get("CC") or "cc")
    subprocess.run(
        [*compiler, "-O1", "-shared", "-fPIC", "-pthread", "-o", target, source], check=True
    )


class CopiersHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if sys.platform != "linux":
            return
        library = Path(self.root, LIBRARY)
        try:
            library.unlink(missing_ok=True)  # a running process may have the old one mapped
            compile_copiers(library)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"gpugrid is built without its copiers: {error}")
            return
        if version != "editable":
            platform = sysconfig.get_platform().replace("-", "_")
            build_data.update(tag=f"py3-none-{platform}", pure_python=False)
            build_data["artifacts"].append(LIBRARY)
