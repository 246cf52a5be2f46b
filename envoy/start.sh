#!/usr/bin/env bash
# Finds the wholetrace program and runs it: from this file's directory in the image, or under dist/.
script_directory=$(dirname "${BASH_SOURCE[0]}")
for program in "$script_directory"/{wholetrace,"../dist/wholetrace-$(uname -m)",../dist/wholetrace}; do
  [[ -f $program ]] && exec "$program" run "$@"
done
echo "wholetrace: no program at $program: run ./build.sh" >&2
exit 2
