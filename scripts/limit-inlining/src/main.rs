//! Rewrites a Wasm module in place, so that Envoy compiles it in half the time.
//!
//! Envoy has V8 compile every function at each start and each upgrade, with no profile. V8 then
//! inlines the first 60 calls of a function that fit its budget, hot or cold. After LLVM's
//! inlining, that doubles the compile time and gains nothing. Envoy has no setting for it, so each
//! large function gets a prologue that uses up the 60:
//!
//! ```text
//! (if (i32.const 0) (then (call $filler)))    ;; $filler calls $empty 59 times
//! ```
//!
//! The branch is never taken, so the module behaves the same in any engine.

use std::error::Error;
use std::process::ExitCode;
use std::{env, fs};

use wasm_encoder::{
    BlockType, CodeSection, Encode, Function, InstructionSink, Module, RawSection, SectionId,
};
use wasmparser::{BinaryReader, CodeSectionReader, Parser, Validator};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// V8's `InliningTree::kMaxInlinedCount`.
const MAX_INLINED_CALLS: usize = 60;
/// V8's budget is twice the caller's size, and `$filler` with its callees takes about 300 bytes of
/// it.
const MIN_BODY_BYTES: usize = 256;
/// The encoding of the type `[] -> []`.
const VOID_FUNCTION_TYPE: [u8; 3] = [0x60, 0, 0];

fn main() -> ExitCode {
    let result = match &env::args().collect::<Vec<_>>()[..] {
        [_, path] => rewrite_file(path).map_err(|error| format!("{path}: {error}")),
        _ => Err("usage: limit-inlining MODULE".into()),
    };
    let Err(message) = result else {
        return ExitCode::SUCCESS;
    };
    eprintln!("limit-inlining: {message}");
    ExitCode::FAILURE
}

fn rewrite_file(path: &str) -> Result<()> {
    let module = limit_inlining(&fs::read(path)?)?;
    Ok(fs::write(path, module)?)
}

/// The new type and functions come last, so no existing index changes.
fn limit_inlining(module: &[u8]) -> Result<Vec<u8>> {
    let types = Validator::new().validate_all(module)?;
    let mut void_type_index = Vec::new();
    types
        .as_ref()
        .core_type_count_in_module()
        .encode(&mut void_type_index);

    let mut output = Module::new();
    for payload in Parser::new(0).parse_all(module) {
        let Some((id, range)) = payload?.as_section() else {
            continue;
        };
        let data = &module[range.start as usize..range.end as usize];
        if id == SectionId::Type as u8 {
            output.section(&RawSection {
                id,
                data: &append_entries(data, &VOID_FUNCTION_TYPE, 1)?,
            });
        } else if id == SectionId::Function as u8 {
            output.section(&RawSection {
                id,
                data: &append_entries(data, &void_type_index, 2)?,
            });
        } else if id == SectionId::Code as u8 {
            output.section(&rewrite_code(data, types.as_ref().function_count())?);
        } else {
            output.section(&RawSection { id, data });
        }
    }
    let output = output.finish();
    wasmparser::validate(&output)
        .map_err(|error| format!("the rewritten module is not valid: {error}"))?;
    Ok(output)
}

/// Returns the data of a vector section with `count` copies of `entry` appended.
fn append_entries(section: &[u8], entry: &[u8], count: u32) -> Result<Vec<u8>> {
    let mut reader = BinaryReader::new(section, 0);
    let mut output = Vec::new();
    (reader.read_var_u32()? + count).encode(&mut output);
    output.extend(reader.read_bytes(reader.bytes_remaining())?);
    output.extend(entry.repeat(count as usize));
    Ok(output)
}

/// Adds the prologue to each large body, and appends `$empty` and `$filler`. `function_count`
/// includes imports.
fn rewrite_code(section: &[u8], function_count: u32) -> Result<CodeSection> {
    let empty_index = function_count;
    let filler_index = function_count + 1;
    let mut prologue = Vec::new();
    InstructionSink::new(&mut prologue)
        .i32_const(0)
        .if_(BlockType::Empty)
        .call(filler_index)
        .end();

    let mut code = CodeSection::new();
    for body in CodeSectionReader::new(BinaryReader::new(section, 0))? {
        let body = body?;
        let mut bytes = body.as_bytes().to_vec();
        if bytes.len() >= MIN_BODY_BYTES {
            let locals_end =
                bytes.len() - body.get_binary_reader_for_operators()?.bytes_remaining();
            bytes.splice(locals_end..locals_end, prologue.iter().copied());
        }
        code.raw(&bytes);
    }
    code.function(&build_caller(empty_index, 0));
    code.function(&build_caller(empty_index, MAX_INLINED_CALLS - 1));
    Ok(code)
}

fn build_caller(callee_index: u32, call_count: usize) -> Function {
    let mut function = Function::new([]);
    for _ in 0..call_count {
        function.instructions().call(callee_index);
    }
    function.instructions().end();
    function
}

#[cfg(test)]
mod tests {
    use wasm_encoder::{EntityType, FunctionSection, ImportSection, TypeSection, ValType};
    use wasmparser::{Operator, Payload};

    use super::*;

    /// One import, and one function with a local for each of `nop_counts`.
    fn build_module(nop_counts: &[usize]) -> Vec<u8> {
        let mut types = TypeSection::new();
        types.ty().function([ValType::I32], []);
        let mut functions = FunctionSection::new();
        let mut code = CodeSection::new();
        for &nop_count in nop_counts {
            functions.function(0);
            code.function(
                Function::new([(1, ValType::I64)])
                    .raw([vec![0x01; nop_count], vec![0x0b]].concat()),
            );
        }
        let mut module = Module::new();
        module.section(&types);
        module.section(ImportSection::new().import("env", "log", EntityType::Function(0)));
        module.section(&functions).section(&code);
        module.finish()
    }

    fn parse_bodies(module: &[u8]) -> Vec<Vec<Operator<'_>>> {
        let mut bodies = Vec::new();
        for payload in Parser::new(0).parse_all(module) {
            if let Payload::CodeSectionEntry(body) = payload.unwrap() {
                bodies.push(
                    body.get_operators_reader()
                        .unwrap()
                        .into_iter()
                        .map(|result| result.unwrap())
                        .collect(),
                );
            }
        }
        bodies
    }

    #[test]
    fn only_large_functions_get_prologue() {
        let input = build_module(&[10, MIN_BODY_BYTES]);
        let output = limit_inlining(&input).unwrap();
        let [small, large] = parse_bodies(&input).try_into().unwrap();
        let prologue = vec![
            Operator::I32Const { value: 0 },
            Operator::If {
                blockty: wasmparser::BlockType::Empty,
            },
            Operator::Call { function_index: 4 },
            Operator::End,
        ];
        let filler = [
            vec![Operator::Call { function_index: 3 }; 59],
            vec![Operator::End],
        ]
        .concat();
        assert_eq!(
            parse_bodies(&output),
            [
                small,
                [prologue, large].concat(),
                vec![Operator::End],
                filler
            ]
        );
    }

    #[test]
    fn truncated_module_is_rejected() {
        let module = build_module(&[MIN_BODY_BYTES]);
        for length in [0, 9, module.len() - 1] {
            assert!(
                limit_inlining(&module[..length]).is_err(),
                "length={length}"
            );
        }
    }
}
