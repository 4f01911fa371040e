#!/bin/bash
# Boots a second systemd over a copy-on-write view of ROOT, with the GPU but no network, and runs
# the script GUEST of this folder there. Whatever that installs is in memory, and goes with it.
#
#   in_namespaces.sh ROOT PYTHON GUEST [FOLDER]
#
# FOLDER is laid over the root.
set -euo pipefail
here=$(dirname "$(realpath "$0")")

if [ $$ != 1 ]; then
    group=$(findmnt -nfo TARGET -t cgroup2)$(sed -n 's/^0:://p' /proc/self/cgroup)/gpugrid-proof-$$
    work=$(mktemp -d)
    mkdir "$group"
    trap 'find "$group" -depth -type d -delete; rm "$work/log"; rmdir "$work"{/memory,}' EXIT
    (
        echo $BASHPID >"$group/cgroup.procs"
        work=$work exec timeout -s KILL "${LIMIT_S:-600}" \
            unshare --pid --mount --net --ipc --uts --cgroup --kill-child "$0" "$@"
    ) || true
    cat "$work/log"
    grep -q ^PASSED "$work/log"
    exit
fi

touch "$work/log"
mkdir "$work/memory"
mount -t tmpfs tmpfs "$work/memory"
cd "$work/memory"
mkdir upper spare root
[ -z "${4:-}" ] || cp -a "$4/." upper
mount -t overlay overlay -o lowerdir="$1",upperdir=upper,workdir=spare root
cd root
[ "$1" != / ] || findmnt -rno TARGET | { grep -E '^/(usr|opt)/' || true; } | while read -r target; do
    mount --bind -o ro "$target" ".$target"
done
mount -t proc proc proc
mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
# A suspend in there only writes to this file.
if [ -d sys/power ]; then
    mount -t tmpfs tmpfs sys/power
    echo mem >sys/power/state
fi
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs -o mode=755 tmpfs dev
shopt -s nullglob
cp -a /dev/{null,zero,full,random,urandom,tty} /dev/nvidia* dev
mkdir dev/pts
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
cp "$here"/*.py opt
touch opt/log
mount --bind "$work/log" opt/log

# None of this machine's own services starts.
rm -rf etc/systemd/system etc/gpugrid var/lib/gpugrid{,-agent}
mkdir -p etc/systemd/system
cd etc/systemd/system
printf '[Unit]\nDefaultDependencies=no\n' | tee {sysinit,basic,network-online}.target >/dev/null
for wanted in ../../../usr/lib/systemd/system/{sysinit,basic}.target.wants/*; do
    ln -sf /dev/null "${wanted##*/}"
done
rm systemd-journald.service
ln -s /dev/null modprobe@.service
cat >proof.service <<UNIT
[Unit]
Wants=systemd-journald.service
After=systemd-journald.service
SuccessAction=exit-force
FailureAction=exit-force
[Service]
Environment=HOST=127.0.0.1 WAIT_S=${WAIT_S:-40}
ExecStart=$2 -u /opt/$3
StandardOutput=append:/opt/log
UNIT
cd ../../..
pivot_root . mnt
umount -l mnt
mount --make-rshared /
exec env -i container=gpugrid-proof /usr/lib/systemd/systemd --unit=proof.service
