//! The program, run as `build.sh` runs it.

use std::fs;
use std::path::Path;
use std::process::Command;

use wasm_encoder::{
    CodeSection, CustomSection, ExportKind, ExportSection, Function, FunctionSection, Instruction,
    Module, TypeSection,
};

const SIMD: &[Instruction] = &[Instruction::V128Const(1), Instruction::Drop];

/// Builds a module that exports one function under each of `names`, and has `unwanted` in a custom
/// section.
fn build_module(names: &[&str], body: &[Instruction]) -> Vec<u8> {
    let mut types = TypeSection::new();
    let mut exports = ExportSection::new();
    let mut function = Function::new([]);
    types.ty().function([], []);
    for name in names {
        exports.export(name, ExportKind::Func, 0);
    }
    for instruction in body.iter().chain([&Instruction::End]) {
        function.instruction(instruction);
    }
    let mut module = Module::new();
    module
        .section(&types)
        .section(FunctionSection::new().function(0))
        .section(&exports);
    module.section(CodeSection::new().function(&function));
    module.section(&CustomSection {
        name: "notes".into(),
        data: b"unwanted".into(),
    });
    module.finish()
}

/// Returns `module` without its export `unwanted`, or the error message.
fn run_remove_export(test_name: &str, module: &[u8]) -> Result<Vec<u8>, String> {
    let [input, output] = ["in", "out"].map(|extension| {
        Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{test_name}.{extension}"))
    });
    fs::write(&input, module).unwrap();
    _ = fs::remove_file(&output);
    let process_output = Command::new(env!("CARGO_BIN_EXE_remove-export"))
        .arg("unwanted")
        .args([&input, &output])
        .output()
        .unwrap();
    assert_eq!(
        process_output.status.success(),
        output.exists(),
        "{process_output:?}"
    );
    fs::read(output).map_err(|_| String::from_utf8_lossy(&process_output.stderr).into())
}

#[test]
fn only_named_export_is_removed() {
    let before = build_module(&["first", "unwanted", "unwanted_not"], SIMD);
    assert_eq!(
        run_remove_export("found", &before),
        Ok(build_module(&["first", "unwanted_not"], SIMD))
    );
}

#[test]
fn missing_export_is_an_error() {
    let error_message =
        run_remove_export("absent", &build_module(&["unwanted_not"], SIMD)).unwrap_err();
    assert!(
        error_message.contains("no export is named unwanted"),
        "{error_message}"
    );
}

#[test]
fn invalid_module_is_not_written() {
    let error_message = run_remove_export(
        "invalid",
        &build_module(&["unwanted"], &[Instruction::Drop]),
    )
    .unwrap_err();
    assert!(error_message.contains("not valid"), "{error_message}");
}

#[test]
fn truncated_module_is_an_error() {
    let valid_module = build_module(&["unwanted"], SIMD);
    for length in [0, 9, valid_module.len() - 20, valid_module.len() - 1] {
        let error_message = run_remove_export("cut", &valid_module[..length]).unwrap_err();
        assert!(
            error_message.starts_with("remove-export: "),
            "{error_message}"
        );
    }
}
