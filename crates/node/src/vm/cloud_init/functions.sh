#!/bin/sh
# berth: this pod's environment and volumes. It needs only a shell, and may run again.

# berth_write FILE TEXT
berth_write() { mkdir -p "${1%/*}" && printf %s "$2" >"$1"; }

# berth_disk VOLUME: prints its device. The serial number is the start of the volume's name.
berth_disk() {
    for disk in /sys/block/*; do
        serial=$({ cat "$disk/serial" || tail -c +5 "$disk/device/vpd_pg80"; } 2>/dev/null)
        [ "$serial" != "$(printf %.20s "$1")" ] || { echo "/dev/${disk##*/}" && return; }
    done
    false
}

# berth_link VOLUME PATH
berth_link() {
    disk=$(berth_disk "$1") || return 0
    if [ -L "$2" ] || [ ! -e "$2" ]; then mkdir -p "${2%/*}/" && ln -sfn "$disk" "$2"; fi
}

# berth_mount VOLUME PATH SUBPATH: a blank disk first gets a filesystem.
berth_mount() {
    disk=$(berth_disk "$1") || return 0
    whole=/run/berth/$1
    if ! grep -q " $whole " /proc/mounts; then
        if [ "$(head -c 1048576 "$disk" | md5sum)" = "$(head -c 1048576 /dev/zero | md5sum)" ]; then
            mkfs.ext4 -q -F "$disk" 2>/dev/null || mke2fs -F "$disk" >/dev/null
        fi
        [ ! -b "${disk}1" ] || disk=${disk}1
        mkdir -p "$whole"
        mount "$disk" "$whole" 2>/dev/null || mount -r "$disk" "$whole" || return
    fi
    [ "$(stat -L -c %d "$2" 2>/dev/null)" != "$(stat -c %d "$whole")" ] || return 0
    if [ -f "$whole/$3" ]; then
        mkdir -p "${2%/*}/" && touch "$2"
    else
        mkdir -p "$whole/$3" "$2"
    fi
    mount -o bind "$whole/$3" "$2"
}
