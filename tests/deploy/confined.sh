#!/bin/bash
# As the root of new user, mount and network namespaces: what the image gives the server.
# Usage: confined.sh SCRATCH CONFIG_FOLDER COMMAND...
set -euo pipefail
scratch=$1 config=$2
shift 2
ip link set lo up
mkdir -p "$scratch"/{etc/fedserve,var/fedserve,tmp}
cp "$config"/* "$scratch/etc/fedserve"
cp /etc/{passwd,group,nsswitch.conf,ld.so.cache} "$scratch/etc"
cp -a /etc/alternatives "$scratch/etc"
echo "127.0.0.1 localhost fedserve fl.example.org" > "$scratch/etc/hosts"
mount --bind -o ro "$scratch/etc" /etc
mount --bind "$scratch/var" /var/lib
mount --bind "$scratch/tmp" /tmp
mount -o remount,bind,ro /
cd /var/lib/fedserve
exec unshare --map-user=10001 --map-group=10001 "$@"
