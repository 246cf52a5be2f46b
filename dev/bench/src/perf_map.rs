//! Writes a `perf` symbol map for the module's functions, which Envoy's V8 does not do.
//!
//! V8 starts a module's code with a jump table that has one slot for each function, in index order.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use harness::envoy::get_module_path;
use wasmparser::{KnownCustom, Name, Parser, Payload};

/// x86-64's `jmp rel32`.
const JUMP_OPCODE: u8 = 0xe9;
/// Upper bound on the size of a jump table slot, with its padding.
const MAX_SLOT_SIZE: usize = 16;

/// Does nothing unless the module was built with a name section, as `./build.sh profile` builds it.
pub fn write_perf_map(pid: u32) {
    let Some(names) =
        read_function_names(&fs::read(get_module_path()).expect("cannot read the module"))
    else {
        return;
    };
    let process_memory =
        File::open(format!("/proc/{pid}/mem")).expect("cannot open Envoy's memory");
    let mut map = String::new();
    for (start, end) in list_jit_mappings(pid) {
        let mut table = vec![0; (names.len() * MAX_SLOT_SIZE).min((end - start) as usize)];
        process_memory
            .read_exact_at(&mut table, start)
            .expect("cannot read Envoy's memory");
        let mut functions: Vec<_> = iter_jump_targets(&table, start).zip(&names).collect();
        functions.retain(|(address, _)| (start..end).contains(address));
        if functions.len() > names.len() * 9 / 10 {
            functions.sort();
            let ends = functions
                .iter()
                .skip(1)
                .map(|(address, _)| *address)
                .chain([end]);
            map.extend(
                functions.iter().zip(ends).map(|((address, name), end)| {
                    format!("{address:x} {:x} {name}\n", end - address)
                }),
            );
        }
    }
    fs::write(format!("/tmp/perf-{pid}.map"), map).expect("cannot write the perf map");
}

/// Returns the names of the functions that `module` defines, in index order.
fn read_function_names(module: &[u8]) -> Option<Vec<String>> {
    let mut import_count = 0;
    let mut function_count = 0;
    let mut names = HashMap::new();
    for payload in Parser::new(0).parse_all(module).flatten() {
        match payload {
            Payload::ImportSection(imports) => import_count = imports.count(),
            Payload::FunctionSection(functions) => function_count = functions.count(),
            Payload::CustomSection(section)
                if let KnownCustom::Name(parts) = section.as_known() =>
            {
                for part in parts.flatten() {
                    if let Name::Function(functions) = part {
                        names.extend(
                            functions
                                .into_iter()
                                .flatten()
                                .map(|naming| (naming.index, naming.name)),
                        );
                    }
                }
            }
            _ => {}
        }
    }
    let demangle_name = |index| {
        format!(
            "{:#}",
            rustc_demangle::demangle(names.get(&index).unwrap_or(&"unnamed"))
        )
    };
    (!names.is_empty()).then(|| {
        (import_count..import_count + function_count)
            .map(demangle_name)
            .collect()
    })
}

/// Returns the address ranges of the anonymous executable mappings of `pid`.
fn list_jit_mappings(pid: u32) -> Vec<(u64, u64)> {
    let maps =
        fs::read_to_string(format!("/proc/{pid}/maps")).expect("cannot read Envoy's memory map");
    let range = |line: &str| {
        let [range, access, _, _, _] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let (start, end) = range.split_once('-').filter(|_| access.contains('x'))?;
        u64::from_str_radix(start, 16)
            .ok()
            .zip(u64::from_str_radix(end, 16).ok())
    };
    maps.lines().filter_map(range).collect()
}

fn iter_jump_targets(table: &[u8], address: u64) -> impl Iterator<Item = u64> {
    let mut cursor = 0;
    std::iter::from_fn(move || {
        cursor += table
            .get(cursor..)?
            .iter()
            .position(|byte| *byte == JUMP_OPCODE)?
            + 5;
        let offset = i32::from_le_bytes(table.get(cursor - 4..cursor)?.try_into().ok()?);
        Some((address + cursor as u64).wrapping_add_signed(offset.into()))
    })
}
