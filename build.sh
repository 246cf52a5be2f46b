#!/usr/bin/env bash
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "${BASH_SOURCE[0]}")"

usage='usage: ./build.sh [COMMAND]

  (none)            write the module, dist/wholetrace.wasm, and the program, dist/wholetrace
  demo              real Envoy between a stand-in Runtime and a stand-in Glassray
  run [ROLE]        the shipped config against your Runtime and Glassray (docs/deploying.md)
  test              lint, the unit tests, the simulation, the contract suite and the tests in real Envoy
  test all          those, and the parts that need more tools (CONTRIBUTING.md)
  test runtime      the contract suite against a real Runtime that is already running (CONTRIBUTING.md)
  test PART...      only those parts; --except PART... at the end excludes parts
  bench [OPTION...] compare with the OpenTelemetry Collector (bench --help)
  profile ROW       CPU profile of the Envoy workers in one row of the benchmark
  image             write dist/wholetrace-image.tar, an OCI image for x86-64 and AArch64
  dist              write the release archive under dist/
  tools NAME...     install pinned tools under target/ (scripts/tools.sh)

With WHOLETRACE_WASM set, every command uses that module, and builds a program only if dist/ lacks it.'

fail() {
  echo "build.sh: $*" >&2
  exit 2
}

source scripts/tools.sh
source scripts/notices.sh
source scripts/release.sh
source scripts/test.sh

# Read before build_module sets the variable.
is_prebuilt=${WHOLETRACE_WASM:+yes}

# build_filter PACKAGE OUTPUT [RUSTC_FLAG...]
build_filter() {
  install_tools wasm-target
  # The crate type is set here and not in Cargo.toml: Cargo leaves LTO off for a crate that is also a Rust library.
  cargo rustc --crate-type cdylib --locked --package "$1" --profile module --target wasm32-wasip1 --target-dir target -- "${@:3}"
  # The SDK exports every callback. Envoy skips one that is missing, so this keeps the chunks of
  # a response out of the VM.
  cargo run --locked --package remove-export -- proxy_on_response_body "target/wasm32-wasip1/module/$1.wasm" "$2"
  # Envoy then compiles the module in half the time.
  cargo run --locked --package limit-inlining -- "$2"
  chmod 644 "$2"
}

build_module() {
  if [[ -z ${WHOLETRACE_WASM:-} ]]; then
    WHOLETRACE_WASM=dist/wholetrace.wasm
    mkdir -p dist
    build_filter wholetrace "$WHOLETRACE_WASM"
  fi
  WHOLETRACE_WASM=$(realpath --canonicalize-existing "$WHOLETRACE_WASM")
  export WHOLETRACE_WASM
}

# build_program MACHINE: writes dist/wholetrace-MACHINE, where MACHINE is as `uname -m` gives it.
build_program() {
  local target=$1-unknown-linux-musl
  [[ ! $is_prebuilt || ! -x dist/wholetrace-$1 ]] || return 0
  rust_target "$target"
  cargo build --locked --package launcher --profile program --target "$target" --target-dir target
  install -D "target/$target/program/wholetrace" "dist/wholetrace-$1"
}

build() {
  build_module
  build_program "$(uname -m)"
  [[ dist/wholetrace -ef dist/wholetrace-$(uname -m) ]] || ln --force "dist/wholetrace-$(uname -m)" dist/wholetrace
}

run_demo() {
  install_tools envoy
  cargo run --locked --package demo
}

build_bench() {
  build
  install_tools envoy collector
  mkdir -p target/bench
  build_filter floor target/bench/floor.wasm
  cargo build --locked --package bench --target-dir target
}

run_profile() {
  local perf_data=target/bench/perf.data sort_key
  (($#)) || fail 'profile takes a row of the benchmark; bench --help lists them'
  need perf 'to profile: install linux-perf'
  build_bench
  build_filter wholetrace target/bench/named.wasm -C strip=none
  WHOLETRACE_WASM=$PWD/target/bench/named.wasm perf record --quiet --event cpu-clock --output "$perf_data" target/debug/bench --quick "$@"
  for sort_key in dso symbol; do
    perf report --input "$perf_data" --stdio --quiet --comms wrk:worker_0,wrk:worker_1,wholetrace \
      --percentage relative --sort "comm,$sort_key" --percent-limit 0.5
  done
}

command=${1:-module}
shift || true
case $command in
  module) build; echo "$WHOLETRACE_WASM" ;;
  demo) build; run_demo ;;
  run) build; install_tools envoy; exec envoy/start.sh "$@" ;;
  test) run_tests "$@" ;;
  bench) build_bench; target/debug/bench "$@" ;;
  profile) run_profile "$@" ;;
  image) build; write_image dist/wholetrace-image.tar; echo dist/wholetrace-image.tar ;;
  dist) build; check_release; write_dist ;;
  tools) install_tools "$@" ;;
  -h | --help | help) echo "$usage" ;;
  *) fail "no command is named '$command'"$'\n'"$usage" ;;
esac
