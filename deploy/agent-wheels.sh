#!/bin/sh
# Usage: deploy/agent-wheels.sh FOLDER [PACKAGE...]
# Gather the wheels of an agent without the collector's libraries, for this Python and machine type.
# Add `tpu-info` for TPUs. Install them, with no network, by
#   pip install --no-index --no-deps FOLDER/*.whl
set -eu
checkout=$(dirname "$0")/..
folder=${1:?name a folder for the wheels}
shift
pip="${PYTHON:-python3} -m pip"
if ls "$folder"/*.whl >/dev/null 2>&1; then
  echo "$folder already holds wheels, which may be of other versions; name a new folder" >&2
  exit 2
fi
$pip wheel -q -w "$folder" -c "$checkout/constraints.txt" -r "$checkout/deploy/agent-requirements.txt" "$@"
$pip wheel -q -w "$folder" --no-deps "$checkout/"
