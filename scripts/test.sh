# shellcheck shell=bash
# The parts of `./build.sh test`. A part whose tool is missing fails with an error that names it.

# These need only rustup, a C compiler and Python with pip.
basic_parts=(lint unit contract envoy)
extended_parts=(bucket browser sdks collector upgrade deployments meshes release gateway)
# `all` excludes these, since they change the settings of a server that they did not start.
explicit_parts=(runtime)

declare -A part_requirements=(
  [bucket]='micromamba, for SeaweedFS'
  [browser]='Chromium'
  [sdks]="Node.js, and Python's venv module"
  [collector]='Go'
  [upgrade]='the git history'
  [deployments]='micromamba and openssl, and promtool or apt-get'
  [meshes]='micromamba and openssl, and CRDS'
  [release]="micromamba, git, curl, and Python's venv module"
  [gateway]='micromamba, Go, ip, curl, openssl and user namespaces'
  [runtime]='a running Runtime, and the CONTRACT_ variables'
)

# Most Envoy tests are usually idle. The harness starts each one when a CPU core is available
# (wasm-tests/harness/src/cpu.rs).
envoy_test_threads=12

# run_wasm_tests TARGET [ARGUMENT...]: selects only the wasm-tests package, since adding another
# would change the feature set and force a full rebuild.
run_wasm_tests() {
  cargo test --locked --package wasm-tests --test "$1" -- "${@:2}"
}

# run_wasm_test_part NAME [ARGUMENT...]: runs the tests in wasm-tests/tests/envoy/parts/NAME.rs.
run_wasm_test_part() {
  [[ $(run_wasm_tests envoy --list "parts::$1::") == *': test'* ]] ||
    fail "the part '$1' has no test"
  install_tools envoy
  run_wasm_tests envoy "parts::$1::" "${@:2}"
}

test_lint() {
  install_tools wasm-target rust-linters shellcheck
  cargo fmt --all --check
  cargo fmt --manifest-path fuzz/Cargo.toml --check
  cargo clippy --locked --workspace --all-targets -- -D warnings
  cargo clippy --locked --package wasm-tests --test chart --test gateway -- -D warnings
  # Clippy links nothing, so it does not need libFuzzer, whose build needs a C++ compiler.
  CUSTOM_LIBFUZZER_PATH=/dev/null cargo clippy --manifest-path fuzz/Cargo.toml --target-dir target \
    -- -D warnings
  cargo clippy --locked --package wholetrace --package floor --target wasm32-wasip1 -- -D warnings
  find scripts envoy dev wasm-tests -name node_modules -prune -o -name '*.sh' -print0 |
    xargs -0 shellcheck --external-sources build.sh .ci/run
}

run_native_unit_tests() {
  local package
  for package in wholetrace launcher remove-export limit-inlining bench; do
    cargo test --locked --package "$package"
  done
}

# run_wasm_unit_tests [CARGO_OPTION...]: runs the unit tests as Wasm, where 32-bit sizes can
# overflow. Skips the simulation, which needs threads.
run_wasm_unit_tests() {
  PYTHONPATH=target/tools/wasmtime \
    cargo test --locked --package wholetrace --target wasm32-wasip1 --test working_memory \
      --test core "$@" -- --skip simulation
}

test_unit() {
  install_tools wasm-target wasmtime
  run_wasm_unit_tests --no-run
  # The Wasm tests use one core, so they run in parallel with the native tests. The pipe buffers
  # their output until the native tests finish.
  run_wasm_unit_tests 2>&1 | {
    run_native_unit_tests </dev/null
    cat
  }
}

test_contract() {
  # With this variable, the suite would use a real Runtime in place of the stand-in.
  (unset CONTRACT_RUNTIME_URL && run_wasm_tests contract)
}

test_runtime() {
  local name missing_variables=()
  for name in CONTRACT_RUNTIME_URL CONTRACT_API_KEY CONTRACT_MANAGEMENT_KEY; do
    [[ ${!name:-} ]] || missing_variables+=("$name")
  done
  ((${#missing_variables[@]} == 0)) ||
    fail "the part 'runtime' needs a Runtime 0.88 that is already running. Not set: ${missing_variables[*]}

  CONTRACT_RUNTIME_URL      its address, such as http://localhost:4000
  CONTRACT_API_KEY          an application key
  CONTRACT_MANAGEMENT_KEY   a management key
  CONTRACT_OTLP_PORT        the port of 127.0.0.1 that it exports to, with content (default 4318)

The tests replace its model and its tool policy, so use one that nothing else does (CONTRIBUTING.md)."
  # The tests spend their time waiting for the Runtime's batches.
  run_wasm_tests contract --test-threads 8
}

test_envoy() {
  need script 'to give the program a terminal: install util-linux'
  install_tools envoy envoy-1.36
  build
  run_wasm_tests envoy --skip parts:: --test-threads "$envoy_test_threads"
  run_wasm_tests shipped --test-threads "$envoy_test_threads"
}

test_bucket() {
  install_tools seaweedfs
  build
  run_wasm_test_part bucket
}

test_browser() {
  install_tools chromium
  build
  run_wasm_test_part browser
}

test_sdks() {
  install_tools node-sdk python-sdk
  target/sdks/bin/ruff check --no-cache --target-version py315 \
    --line-length 120 wasm-tests/sdks/*.py tests/support/*.py
  (cd wasm-tests/sdks && node_modules/.bin/oxlint --deny-warnings export-turns.mjs)
  build
  run_wasm_test_part sdks
}

test_collector() {
  local unformatted_files
  install_tools collector
  unformatted_files=$(gofmt -l dev/bench/collector)
  [[ -z $unformatted_files ]] || fail "gofmt would change $unformatted_files"
  go -C dev/bench/collector vet .
  build
  run_wasm_test_part collector
}

test_upgrade() {
  install_tools release-0.2.0
  build
  run_wasm_test_part upgrade --test-threads "$envoy_test_threads"
}

test_deployments() {
  install_tools envoy envoy-1.36 envoy-1.40 jq compose kubernetes helm promtool
  build
  wasm-tests/deployments/envoy.sh
  wasm-tests/deployments/kubernetes.sh plain
  wasm-tests/deployments/monitoring.sh
  run_wasm_tests chart
}

test_meshes() {
  [[ -d ${CRDS:-} ]] ||
    fail 'CRDS must name a directory with the CRDs of Istio 1.30, Envoy Gateway 1.9 and its Gateway API release'
  install_tools jq kubernetes helm
  wasm-tests/deployments/kubernetes.sh meshes
}

# shellcheck disable=SC2154 # release.sh assigns architectures.
test_release() {
  local architecture unpack_directory=$PWD/target/image/unpacked
  install_tools skopeo python-sdk
  need curl 'to follow docs/getting-started.md'
  build
  check_release
  write_dist
  for architecture in "${!architectures[@]}"; do
    unpack_image dist/wholetrace-image.tar "${architectures[$architecture]}" \
      "$unpack_directory/$architecture"
    cmp "$WHOLETRACE_WASM" "$unpack_directory/$architecture/plugin.wasm"
    cmp "dist/wholetrace-$architecture" "$unpack_directory/$architecture/wholetrace"
  done
  unpack_directory+=/$(uname -m)
  # The launcher in the image must not depend on a file outside the image.
  bash "$unpack_directory/start.sh" --print >"$unpack_directory/bootstrap.yaml"
  envoy/start.sh --print | cmp - "$unpack_directory/bootstrap.yaml"
  env -u WHOLETRACE_WASM "$unpack_directory/wholetrace" install "$unpack_directory/installed"
  WHOLETRACE_PROGRAM=$unpack_directory/installed/wholetrace \
    WHOLETRACE_WASM=$unpack_directory/installed/wholetrace.wasm run_demo
  run_wasm_test_part release
}

test_gateway() {
  local runner=$PWD/wasm-tests/deployments/gateway.sh
  build
  install_tools envoy jq kubernetes helm envoy-gateway
  need ip 'to set up a network namespace: install iproute2'
  write_image target/image/image.tar
  cargo test --locked --package wasm-tests --test gateway \
    --config "target.'cfg(unix)'.runner = ['$runner']"
}

is_in_list() {
  [[ " ${*:2} " == *" $1 "* ]]
}

# run_tests [all | PART...] [--except PART...]
run_tests() {
  local all_parts=("${basic_parts[@]}" "${extended_parts[@]}" "${explicit_parts[@]}")
  local selected_parts=() excluded_parts=() passed_parts=() part
  while (($#)) && [[ $1 != --except ]]; do
    if [[ $1 == all ]]; then
      selected_parts+=("${basic_parts[@]}" "${extended_parts[@]}")
    else
      selected_parts+=("$1")
    fi
    shift
  done
  ((${#selected_parts[@]})) || selected_parts=("${basic_parts[@]}")
  excluded_parts=("${@:2}")
  for part in "${selected_parts[@]}" "${excluded_parts[@]}"; do
    is_in_list "$part" "${all_parts[@]}" ||
      fail "the tests have no part named '$part'. The parts are: ${all_parts[*]}"
  done

  for part in "${selected_parts[@]}"; do
    is_in_list "$part" "${excluded_parts[@]}" "${passed_parts[@]}" && continue
    echo "== $part"
    "test_$part"
    passed_parts+=("$part")
  done

  echo "Passed: ${passed_parts[*]:-nothing}"
  for part in "${all_parts[@]}"; do
    is_in_list "$part" "${passed_parts[@]}" ||
      echo "Not run: ./build.sh test $part${part_requirements[$part]:+, which needs ${part_requirements[$part]}}"
  done
}
