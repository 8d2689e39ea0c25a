#!/usr/bin/env bash
# Puts the real programs that test gRPC, traces, deploy/, helm/ and docker/ in .tools/bin. Needs micromamba, and
# Debian's apt for Prometheus, since conda-forge's has no promtool. It changes nothing outside.
set -euo pipefail
cd "$(dirname "$0")/.."

command -v micromamba >/dev/null || { echo "error: Install micromamba first." >&2 && exit 1; }
micromamba create --quiet --yes --prefix "$PWD/.tools" --override-channels --channel conda-forge \
    kubernetes-helm kubernetes-server kubernetes-client etcd buildah docker-compose grpcurl otel-tui \
    redis-server

mkdir -p .tools/debian/lists/partial
cd .tools/debian
apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update || echo "Some of apt's sources did not answer."
"${apt[@]}" download prometheus debootstrap
for package in *.deb; do dpkg-deb --extract "$package" .; done
ln -sf ../debian/usr/bin/{prometheus,promtool} ../debian/usr/sbin/debootstrap ../bin/
