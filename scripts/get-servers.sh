#!/usr/bin/env bash
# Fetch the programs that the tests run against, unless they are on PATH already.
# Servers are unpacked into a cache, not installed, so that no system service starts.
# With the argument `cluster`, fetch Kubernetes and Slurm instead: 170 MB, and 710 MB on disk.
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

unpack() { # into a folder, these packages and what the system lacks of their dependencies
  local folder=$1
  shift
  echo "unpacking $* into $folder"
  mkdir -p "$cache/apt/lists/partial" "$cache/apt/archives/partial"
  if own_apt update && own_apt install -y --reinstall --download-only --no-install-recommends "$@"; then
    for deb in "$cache"/apt/archives/*.deb; do dpkg -x "$deb" "$folder"; done
  else
    without "$*"
  fi
  rm -rf "$cache/apt"
}

from_conda_forge() { # into a folder, these packages
  local folder=$1 conda
  shift
  if conda=$(command -v micromamba || command -v mamba || command -v conda); then
    "$conda" create -q -y -p "$folder" --override-channels -c conda-forge "$@" >/dev/null || without "$*"
  else
    without "$* (put micromamba on PATH)"
  fi
}

if [ "${1:-}" = cluster ]; then
  CI=true
  [ -x "$cache/kubernetes/bin/kube-apiserver" ] || from_conda_forge "$cache/kubernetes" \
    kubernetes-server kubernetes-client etcd kubernetes-helm
  if [ ! -x "$cache/slurm/usr/sbin/slurmd" ]; then
    unpack "$cache/slurm" slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge
    # Under the names that Debian's alternatives point to, the daemons ignore their GRES.
    for name in slurmctld slurmstepd slurmd; do
      [ -e "$cache/slurm/usr/sbin/$name" ] || ln -s $name-wlm "$cache/slurm/usr/sbin/$name"
    done
  fi
  if [ ! -x "$cache/focus/bin/focus-validator" ]; then # it needs a later Python than we do
    from_conda_forge "$cache/focus" python=3.12 pip
    "$cache/focus/bin/pip" install -q focus-validator==2.2.1 pyarrow==21.0.0 # later ones refuse its NumPy
  fi
  exit
fi

packages=()
have mosquitto || packages+=(mosquitto)
have mosquitto_sub || packages+=(mosquitto-clients)
have influxd || packages+=(influxdb)
for name in victoria-metrics prometheus prometheus-alertmanager prometheus-node-exporter; do
  have "$name" || packages+=("$name")
done
[ ${#packages[@]} = 0 ] || unpack "$root" "${packages[@]}"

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

have llama-server || from_conda_forge "$cache/llama" 'llama.cpp=9222=cpu*'
