#!/bin/sh
# Creates the development environment, first installing Python if a fresh Debian machine lacks it.
set -eu
if ! python3 -c 'import ensurepip' 2>/dev/null; then
    echo "About to install Debian's python3-venv and ca-certificates." >&2
    sudo=
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends python3-venv ca-certificates
fi
python3 -m venv "$1"
"$1/bin/python" -m pip install --quiet --editable . --requirement requirements-dev.txt
