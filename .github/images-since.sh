#!/bin/sh
# Keeps a runner's disk from filling. `note FILE` lists Docker's images; `remove FILE` removes those that came since.
set -eu
action=$1 noted=$2
if [ "$action" = remove ] && [ ! -f "$noted" ]; then
    exit 0  # the job ended before it brought any
fi
images=$(docker image ls --all --quiet --no-trunc)
if [ "$action" = note ]; then
    echo "$images" > "$noted"
    exit 0
fi
for image in $images; do
    # Removing one image may take its untagged parents along.
    if ! grep -qxF "$image" "$noted" && docker image inspect "$image" > /dev/null 2>&1; then
        docker image rm --force "$image"
    fi
done
