# Functions that make a Debian 12 in $base. They need root and debootstrap.

# make_debian PACKAGE...
make_debian() {
    [ ! -e "$base/opt/gpugrid" ] || return 0
    mkdir -p "$base"
    debootstrap --variant=minbase bookworm "$base"
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$base/usr/sbin/policy-rc.d"
    DEBIAN_FRONTEND=noninteractive chroot "$base" apt-get install -y --no-install-recommends \
        systemd systemd-sysv dbus libpam-systemd polkitd python3-venv iproute2 procps login "$@"
    chroot "$base" python3 -m venv /opt/gpugrid
}

# get_wheels REQUIREMENT...
get_wheels() {
    python3 -m pip download -q --python-version 3.11 --only-binary :all: -d "$base/wheels" \
        --platform=manylinux{_2_34,_2_28,2014}_x86_64 --platform linux_x86_64 "$@"
}

# install_gpugrid CHECKOUT
install_gpugrid() {
    local pip=(env -i "$(command -v chroot)" "$base" /opt/gpugrid/bin/pip -q)
    python3 -m pip wheel -q --no-deps -w "$base/wheels" "$1"
    get_wheels "$base"/wheels/gpugrid-*.whl
    "${pip[@]}" uninstall -y gpugrid
    "${pip[@]}" install --no-index --find-links /wheels gpugrid
    rm "$base"/wheels/gpugrid-*.whl
}
