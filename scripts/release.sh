# shellcheck shell=bash
# The image and the release archive.

version=$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)

# Maps each target machine, as `uname -m` names it, to its OCI architecture.
declare -A architectures=([x86_64]=amd64 [aarch64]=arm64)

# Creates a reproducible archive that any user can read.
create_archive() {
  tar --create --gzip --sort name --mtime @0 --owner 0 --group 0 --numeric-owner --mode u+w,go-w,a+rX "$@"
}

# store_blob MEDIA_TYPE: moves its input into the image's layout, and prints its descriptor.
store_blob() {
  local temp_file=target/image/blob.$BASHPID digest
  cat >"$temp_file"
  digest=$(sha256sum <"$temp_file" | cut -d ' ' -f 1)
  jq -nc --arg type "application/vnd.oci.image.$1" --arg digest "sha256:$digest" --argjson size "$(wc -c <"$temp_file")" \
    '{mediaType: $type, digest: $digest, size: $size}'
  mv "$temp_file" "target/image/layout/blobs/sha256/$digest"
}

# write_manifest MACHINE: prints the descriptor of its manifest.
# Istio and Envoy Gateway read plugin.wasm from the last layer. The first holds the program, for plain Envoy.
write_manifest() {
  local staging_directory=$PWD/target/image platform layer layers=() diff_ids=() config
  platform=$(jq -nc --arg architecture "${architectures[$1]}" '{architecture: $architecture, os: "linux"}')
  install -D "dist/wholetrace-$1" "$staging_directory/wholetrace"
  create_archive --file "$staging_directory/launcher.tar.gz" LICENSE \
    -C "$staging_directory" THIRD-PARTY-NOTICES wholetrace -C "$PWD/envoy" start.sh
  create_archive --file "$staging_directory/module.tar.gz" -C "$staging_directory" plugin.wasm
  for layer in "$staging_directory"/{launcher,module}.tar.gz; do
    layers+=("$(store_blob layer.v1.tar+gzip <"$layer")")
    diff_ids+=("sha256:$(gzip --decompress <"$layer" | sha256sum | cut -d ' ' -f 1)")
  done
  config=$(jq -c '. + {config: {Entrypoint: ["/wholetrace"]}, rootfs: {type: "layers", diff_ids: $ARGS.positional}}' \
    --args "${diff_ids[@]}" <<<"$platform" | store_blob config.v1+json)
  jq -c '{schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json", config: ., layers: $ARGS.positional}' \
    --jsonargs "${layers[@]}" <<<"$config" | store_blob manifest.v1+json | jq -c --argjson platform "$platform" '.platform = $platform'
}

write_image() {
  local staging_directory=target/image machine
  install_tools skopeo jq
  for machine in "${!architectures[@]}"; do build_program "$machine"; done
  rm -rf "$staging_directory" "$1"
  mkdir -p "$staging_directory/layout/blobs/sha256" "$(dirname "$1")"
  cp "$WHOLETRACE_WASM" "$staging_directory/plugin.wasm"
  print_notices >"$staging_directory/THIRD-PARTY-NOTICES"
  echo '{"imageLayoutVersion": "1.0.0"}' >"$staging_directory/layout/oci-layout"
  for machine in "${!architectures[@]}"; do write_manifest "$machine"; done |
    jq -sc '{schemaVersion: 2, mediaType: "application/vnd.oci.image.index.v1+json", manifests: sort_by(.platform.architecture)}' |
    store_blob index.v1+json | jq -c '{schemaVersion: 2, manifests: [.]}' >"$staging_directory/layout/index.json"
  skopeo --insecure-policy copy --quiet --all "oci:$staging_directory/layout" "oci-archive:$1:$version"
}

# unpack_image IMAGE ARCHITECTURE DIRECTORY
unpack_image() {
  local layers layer
  mkdir -p "$3"
  layers=$(skopeo --override-arch "$2" inspect --format '{{range .Layers}}{{println .}}{{end}}' "oci-archive:$1")
  for layer in $layers; do
    tar --extract --to-stdout --file "$1" "blobs/${layer/://}" | tar --extract --gzip -C "$3"
  done
}

check_release() {
  local machine
  install_tools envoy-1.36
  for machine in "${!architectures[@]}"; do build_program "$machine"; done
  list_linked_crates >target/linked-crates.tsv
  wasm-tests/deployments/release.sh target/linked-crates.tsv
}

# Archives the tracked files and the built dist/, so that every command in the README works in the archive too.
write_dist() {
  local name=wholetrace-$version machines=("${!architectures[@]}") file
  local checksummed_files=("${machines[@]/#/wholetrace-}" wholetrace.wasm)
  local artifacts=(dist/wholetrace dist/wholetrace-image.tar dist/THIRD-PARTY-NOTICES)
  write_image dist/wholetrace-image.tar
  cp target/image/plugin.wasm dist/wholetrace.wasm
  cp target/image/THIRD-PARTY-NOTICES dist/
  for file in "${checksummed_files[@]}"; do
    (cd dist && sha256sum "$file" >"$file.sha256")
    artifacts+=("dist/$file" "dist/$file.sha256")
  done
  git ls-files -z | create_archive --file "dist/$name.tar.gz" --transform "s|^|$name/|S" --null --files-from - "${artifacts[@]}"
  printf '%s\n' "${artifacts[@]}" "dist/$name.tar.gz"
}
