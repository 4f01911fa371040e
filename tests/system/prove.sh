#!/bin/bash
# Boots Debian 12 under qemu, installs gpugrid there from its wheel, and runs guest.py across a
# reboot. The machine has no network. Needs root, debootstrap, qemu-system-x86 and e2fsprogs.
#
#   sudo [ACCEL=kvm] tests/system/prove.sh [WORK_DIR]
set -euo pipefail
here=$(dirname "$(realpath "$0")")
work=$(realpath -m "${1:-/var/tmp/gpugrid-systemd}")
base=$work/base
mkdir -p "$work"

if [ ! -e "$base/opt/gpugrid" ]; then
    packages=systemd,systemd-sysv,udev,dbus,libpam-systemd,polkitd,linux-image-amd64,initramfs-tools
    packages+=,python3,python3-venv,iproute2,kmod,procps,login
    debootstrap --variant=minbase --include="$packages" bookworm "$base"
    chroot "$base" python3 -m venv /opt/gpugrid
fi

rm -f "$base"/wheels/gpugrid-*.whl
python3 -m pip wheel -q --no-deps -w "$base/wheels" "$here/../.."
python3 -m pip download -q --python-version 3.11 --only-binary :all: -d "$base/wheels" \
    --platform manylinux_2_34_x86_64 --platform manylinux_2_28_x86_64 \
    --platform manylinux2014_x86_64 "$base"/wheels/gpugrid-*.whl
pip=(env -i "$(command -v chroot)" "$base" /opt/gpugrid/bin/pip -q)
"${pip[@]}" uninstall -y gpugrid
"${pip[@]}" install --no-index --find-links /wheels gpugrid

echo head >"$base/etc/hostname"
cp "$here/guest.py" "$base/opt/"
cp "$here/attempts.py" "$base"/opt/gpugrid/lib/python3.11/site-packages/
cat >"$base/etc/systemd/system/proof.service" <<UNIT
[Unit]
After=multi-user.target
SuccessAction=poweroff
FailureAction=poweroff
[Service]
Slice=proof.slice
ExecStart=/opt/gpugrid/bin/python -u /opt/guest.py
StandardOutput=file:/dev/ttyS1
UNIT
# Workers give way to everything else, so on one emulated core the rest would starve them.
for slice in proof system; do
    printf '[Slice]\nCPUWeight=10\n' >"$base/etc/systemd/system/$slice.slice"
done
systemctl -q --root "$base" add-wants graphical.target proof.service 2>/dev/null

rm -f "$work/disk.img"
mkfs.ext4 -q -d "$base" "$work/disk.img" 4G
for boot in first second; do
    timeout 3600 qemu-system-x86_64 -accel "${ACCEL:-tcg}" -cpu Nehalem -smp 1 -m 1536M \
        -nic none -display none -monitor none -no-reboot \
        -serial "file:$work/$boot-console.log" -serial "file:$work/$boot.log" \
        -kernel "$base/vmlinuz" -initrd "$base/initrd.img" \
        -append "root=/dev/vda rw console=ttyS0 mem_sleep_default=s2idle mitigations=off tsc=reliable quiet" \
        -drive "file=$work/disk.img,format=raw,if=virtio"
    cat "$work/$boot.log"
done
[ "$(cat "$work"/{first,second}.log | grep -c ^PASSED)" = 2 ]
