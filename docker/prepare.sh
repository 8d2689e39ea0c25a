#!/bin/sh
# What both images share: Python, the user and /data. Its arguments are more packages.
set -eu

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
    ca-certificates procps python3 python3-venv "$@"
apt-get clean
rm -rf /var/lib/apt/lists/*

python3 -m venv /opt/moesaic
# KubeRay may start Ray in a login shell, which resets PATH.
echo "export PATH=/opt/moesaic/bin:$PATH" >/etc/profile.d/moesaic.sh

if id ubuntu >/dev/null 2>&1; then userdel ubuntu; fi # it has our number
useradd --uid 1000 --user-group --create-home moesaic
install --directory --owner moesaic --group moesaic /data
