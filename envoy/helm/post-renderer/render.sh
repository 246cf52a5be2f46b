#!/usr/bin/env bash
# A Helm post-renderer for the Runtime's release: applies the patches that the wholetrace chart writes for it.
# It needs helm and kubectl, and no cluster. See docs/kubernetes.md.
set -euo pipefail

if (($# < 2 || $# > 3)); then
  echo "wholetrace: give the post-renderer the namespace of wholetrace's release, its values file, and its name if that" \
    "is not wholetrace, each after --post-renderer-args" >&2
  exit 2
fi
chart=$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../wholetrace

# A private temporary directory, since the Runtime's manifest contains its secrets.
temp_directory=$(mktemp -d)
trap 'rm -rf "$temp_directory"' EXIT
cat >"$temp_directory/release.yaml"
if [[ ! -s $temp_directory/release.yaml ]]; then
  echo "wholetrace: the post-renderer expected the manifest of the Runtime's release on standard input, and got none" >&2
  exit 2
fi
# templates/runtime-patches.yaml reads the manifest as a file of the chart.
cp -RL "$chart" "$temp_directory/chart"
chmod -R u+w "$temp_directory/chart"
cp "$temp_directory/release.yaml" "$temp_directory/chart/runtime-release.yaml"
"${HELM_BIN:-helm}" template "${3:-wholetrace}" "$temp_directory/chart" --namespace "$1" --values "$2" \
  --kube-version 1.30.0 --show-only templates/runtime-patches.yaml >"$temp_directory/kustomization.yaml"
kubectl kustomize "$temp_directory"
