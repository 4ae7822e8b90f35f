#!/usr/bin/env bash
# Fetch the programs that the tests run against, unless they are on PATH already.
# Servers are unpacked into a cache, not installed, so that no system service starts.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
cache=${TEST_SERVERS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/fleetctl-test}
root=$cache/root
PATH=$PATH:/usr/sbin:$root/usr/bin:$root/usr/sbin:$cache/llama/bin
mkdir -p "$root"

have() { command -v "$1" >/dev/null; }

# In CI everything is needed. Elsewhere the tests that need it skip, with a reason.
without() {
  echo "could not get $1" >&2
  [ -z "${CI:-}" ]
}

# apt with lists of its own, which needs no privileges.
own_apt() {
  apt-get -qq -o Dir::State::Lists="$cache/apt/lists" -o Dir::Cache="$cache/apt" \
    -o Debug::NoLocking=1 -o APT::Sandbox::User="$(id -un)" "$@"
}

packages=()
have mosquitto || packages+=(mosquitto)
have mosquitto_sub || packages+=(mosquitto-clients)
have influxd || packages+=(influxdb)
for name in victoria-metrics prometheus prometheus-alertmanager prometheus-node-exporter; do
  have "$name" || packages+=("$name")
done
if [ ${#packages[@]} -gt 0 ]; then
  echo "unpacking ${packages[*]} into $root"
  mkdir -p "$cache/apt/lists/partial" "$cache/apt/archives/partial"
  if own_apt update && own_apt install -y --download-only --no-install-recommends "${packages[@]}"; then
    for deb in "$cache"/apt/archives/*.deb; do dpkg -x "$deb" "$root"; done
  else
    without "${packages[*]}"
  fi
  rm -rf "$cache/apt"
fi

# Debian's Alertmanager reads its templates from this one path.
templates=/usr/share/prometheus/alertmanager
if [ ! -e $templates/default.tmpl ]; then
  sudo=()
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  "${sudo[@]}" install -D -m 644 -t $templates "$root$templates"/*.tmpl || without "$templates"
fi

tools=()
have cc || tools+=(gcc libc6-dev)
have git || tools+=(git)
have systemd-analyze || tools+=(systemd)
have chromium || have chromium-browser || tools+=(chromium fonts-dejavu-core)
if [ ${#tools[@]} -gt 0 ]; then
  echo "installing ${tools[*]}"
  "$here/apt-install.sh" "${tools[@]}" || without "${tools[*]}"
fi

if ! have llama-server; then
  conda=$(command -v micromamba || command -v mamba || command -v conda || true)
  if [ -n "$conda" ]; then
    "$conda" create -q -y -p "$cache/llama" --override-channels -c conda-forge 'llama.cpp=9222=cpu*' \
      >/dev/null || without llama.cpp
  else
    without "llama.cpp (put llama-server or micromamba on PATH)"
  fi
fi
