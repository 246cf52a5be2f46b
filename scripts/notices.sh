# shellcheck shell=bash
# The third-party notices of the module and the program.

# list_crates PACKAGE TARGET...: name, version and licence, with tabs between.
list_crates() {
  local targets=("${@:2}")
  cargo tree --locked --package "$1" "${targets[@]/#/--target=}" --edges normal,no-proc-macro --prefix none --no-dedupe --format $'{p}\t{l}' |
    sed '/^$/d; /^\(wholetrace\|launcher\) v/d; s/ v/\t/'
}

list_linked_crates() {
  {
    list_crates wholetrace wasm32-wasip1
    list_crates launcher {x86_64,aarch64}-unknown-linux-musl
  } | sort -u
}

print_notices() {
  local crates metadata name crate_version licence package files
  install_tools jq
  crates=$(list_linked_crates)
  metadata=$(cargo metadata --locked --format-version 1)
  cat <<'TEXT'
The module and the program hold code from Rust's standard library (MIT OR Apache-2.0) and from the crates below.
The module also holds code from wasi-libc (MIT OR Apache-2.0). The program also holds code from LLVM's libunwind
(Apache-2.0 WITH LLVM-exception) and from musl (MIT; Copyright (c) Rich Felker, et al.).
TEXT
  while IFS=$'\t' read -r name crate_version licence; do
    package=$(jq -c --arg id "#$name@$crate_version" '.packages[] | select(.id | endswith($id))' <<<"$metadata")
    mapfile -t files < <(find "$(jq -r '.manifest_path | rtrimstr("/Cargo.toml")' <<<"$package")" -maxdepth 1 -type f \
      -iregex '.*/\(licen[cs]e\|notice\|copying\)[^/]*' | sort)
    printf '\n======== %s %s (%s)\n\n' "$name" "$crate_version" "$licence"
    if ((${#files[@]})); then
      cat "${files[@]}"
    elif [[ $licence =~ ^(.*\ OR\ )?Apache-2\.0(\ OR\ .*)?$ ]]; then
      # Unlike MIT's, this licence's text names no copyright holder, so the project's own copy is used.
      jq -r '"From \(.repository). Its package has no licence file. It is used under this licence:"' <<<"$package"
      cat LICENSE
    else
      fail "$name $crate_version has no licence file, and the text of '$licence' cannot be supplied for it"
    fi
  done <<<"$crates"
}
