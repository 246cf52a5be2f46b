# shellcheck shell=bash
# Shared by the checks in this folder. `./build.sh test deployments` runs them with their tools on PATH.
set -euo pipefail
shopt -s inherit_errexit

scratch=$(mktemp -d)
trap '{ jobs -p | xargs -r kill -9; wait; } 2>/dev/null; rm -rf "$scratch"' EXIT

# No check may reach the cluster of whoever runs it.
export KUBECONFIG=$scratch/kubeconfig KUBECACHEDIR=$scratch/cache HELM_CACHE_HOME=$scratch/cache

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# passes WHAT COMMAND...
passes() {
  local output
  output=$("${@:2}" 2>&1) || fail "$1"$'\n'"$output"
  echo "ok: $1"
}

# refuses WHAT TEXT COMMAND...: the command must fail, and say TEXT.
refuses() {
  local output
  if output=$("${@:3}" 2>&1); then fail "$1 was accepted"; fi
  [[ $output == *"$2"* ]] || fail "$1 was refused without saying '$2'"$'\n'"$output"
  echo "ok: $1 is refused"
}
