#!/bin/bash
# Runs the installed services beside a real Xfce, KDE and GNOME, on Xvfb, with logind and polkit.
# Needs root and debootstrap.
#
#   sudo tests/system/prove_desktops.sh [WORK_DIR]
set -euo pipefail
here=$(dirname "$(realpath "$0")")
base=$(realpath -m "${1:-/var/tmp/gpugrid-desktops}")/base
source "$here/debian.sh"

make_debian dbus-user-session xvfb xdotool libxss1 libgl1-mesa-dri libglib2.0-bin upower \
    dconf-gsettings-backend gnome-session gnome-settings-daemon gnome-shell gjs \
    umockdev xfce4-session xfce4-power-manager xfce4-notifyd plasma-desktop powerdevil kwin-x11
install_gpugrid "$here/../.."
WAIT_S=90 exec "$here/in_namespaces.sh" "$base" /opt/gpugrid/bin/python desktops_guest.py
