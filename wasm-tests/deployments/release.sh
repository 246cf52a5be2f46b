#!/usr/bin/env bash
# What must hold of the module and the programs before they ship. Takes the list of their crates, as scripts/notices.sh writes it.
# shellcheck source=wasm-tests/deployments/common.sh
source wasm-tests/deployments/common.sh

# Envoy links every import as it loads a module, so the oldest one that is supported is the judge.
links() {
  env -i "PATH=$PATH" GLASSRAY_API_KEY=key WHOLETRACE_STATE_DIR=none ENVOY=target/tools/envoy-1.36 "WHOLETRACE_WASM=$1" envoy/start.sh -- --mode validate
}

# Every licence that a crate names must be permissive, even one that is only a choice.
permissive() {
  awk -F '\t' '{
    rest = " " $3 " "
    gsub(/[()\/]/, " ", rest)
    while (gsub(/ (OR|AND|WITH LLVM-exception|MIT|Apache-2\.0|BSD-[23]-Clause|0BSD|BSL-1\.0|ISC|Zlib|Unlicense|Unicode-3\.0) /, " ", rest));
    if ($3 == "" || rest ~ /[^ ]/) { print $1 " is under \"" $3 "\""; bad = 1 }
  } END { exit bad || NR == 0 }'
}

# is_static PROGRAM MACHINE: an ELF file for that machine, which names no loader and no library.
is_static() {
  local headers
  headers=$(readelf --file-header --program-headers --dynamic "$1")
  [[ $headers == *"$2"* && $headers != *INTERP* && $headers != *NEEDED* ]] || fail "$1 is not static for $2"
}

passes 'the program for x86-64 is static' is_static dist/wholetrace-x86_64 X86-64
passes 'the program for AArch64 is static' is_static dist/wholetrace-aarch64 AArch64
refuses 'a program that needs a loader' 'not static' is_static "$BASH" ELF

size=$(wc -c <"$WHOLETRACE_WASM")
passes "the module's $size bytes are under 5 MB" test "$size" -lt 5000000

passes 'Envoy 1.36 offers every import' links "$WHOLETRACE_WASM"
LC_ALL=C sed 's/proxy_send_local_response/proxy_send_local_nonsense/' "$WHOLETRACE_WASM" >"$scratch/unknown-import.wasm"
refuses 'an import that Envoy lacks' proxy_send_local_nonsense links "$scratch/unknown-import.wasm"

passes "all $(wc -l <"$1") crates have permissive licences" permissive <"$1"
refuses 'a copyleft crate' GPL-3.0 permissive <<<$'example\t1.0.0\tMIT AND GPL-3.0'
