//! Copies a Wasm module without one of its exports. Nothing is written unless the result is valid.

use std::error::Error;
use std::process::ExitCode;
use std::{env, fs};

use wasm_encoder::{ExportSection, Module, RawSection};
use wasmparser::{Parser, Payload};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> ExitCode {
    let Err(error) = run_command(&env::args().skip(1).collect::<Vec<_>>()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("remove-export: {error}");
    ExitCode::FAILURE
}

fn run_command(arguments: &[String]) -> Result<()> {
    let [name, input, output] = arguments else {
        return Err("usage: remove-export NAME INPUT OUTPUT".into());
    };
    let module = fs::read(input).map_err(|error| format!("cannot read {input}: {error}"))?;
    let module = remove_export(&module, name).map_err(|error| format!("{input}: {error}"))?;
    Ok(fs::write(output, module).map_err(|error| format!("cannot write {output}: {error}"))?)
}

fn remove_export(module: &[u8], name: &str) -> Result<Vec<u8>> {
    let mut copy = Module::new();
    let mut was_found = false;
    for payload in Parser::new(0).parse_all(module) {
        let payload = payload?;
        if let Payload::ExportSection(exports) = payload {
            let mut remaining_exports = ExportSection::new();
            for export in exports {
                match export? {
                    export if export.name == name => was_found = true,
                    export => {
                        _ = remaining_exports.export(export.name, export.kind.into(), export.index)
                    }
                }
            }
            copy.section(&remaining_exports);
        } else if let Some((id, range)) = payload.as_section() {
            let data = module
                .get(range.start as usize..range.end as usize)
                .ok_or("a section is truncated")?;
            copy.section(&RawSection { id, data });
        }
    }
    if !was_found {
        return Err(format!("no export is named {name}").into());
    }
    let copy = copy.finish();
    wasmparser::validate(&copy).map_err(|error| format!("the result is not valid: {error}"))?;
    Ok(copy)
}
