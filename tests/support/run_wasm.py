#!/usr/bin/env python3
"""Cargo's runner for wasm32-wasip1: runs a test program in Wasmtime. Usage: run_wasm.py PROGRAM [ARGUMENT...]"""

import os
import sys

import wasmtime


def run(program: str, arguments: list[str]) -> int:
    wasi = wasmtime.WasiConfig()
    # A panic aborts the program, so output that the test harness had captured would be lost.
    wasi.argv = [program, "--no-capture", *arguments]
    wasi.inherit_stdout()
    wasi.inherit_stderr()
    wasi.preopen_dir(os.getcwd(), os.getcwd())

    store = wasmtime.Store()
    store.set_wasi(wasi)
    module = wasmtime.Module.from_file(store.engine, program)
    linker = wasmtime.Linker(store.engine)
    linker.define_wasi()
    # Envoy's functions, which the program imports and no test calls.
    linker.define_unknown_imports_as_traps(module)
    try:
        linker.instantiate(store, module).exports(store)["_start"](store)
    except wasmtime.ExitTrap as trap:
        return trap.code
    return 0


sys.exit(run(sys.argv[1], sys.argv[2:]))
