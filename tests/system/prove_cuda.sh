#!/bin/bash
# Shows that CUDA works under the units, which a machine under qemu cannot. It leaves nothing
# installed.
#
#   sudo tests/system/prove_cuda.sh /opt/gpugrid/bin/python [FOLDER]
#
# That Python has gpugrid and CuPy. FOLDER is laid over the root, for a machine without systemd.
# /usr and /opt must be on the root file system.
exec "$(dirname "$0")/in_namespaces.sh" / "$1" cuda_guest.py "${2:-}"
