//! Simulates a user of docs/getting-started.md, with the release archive, an empty home directory
//! and no Rust toolchain.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use harness::envoy::{Signal, resolve_project_path};
use rustix::process::{Pid, kill_process_group};
use stand_ins::runtime;
use stand_ins::wait::wait_until_some;
use tempfile::{NamedTempFile, TempDir};
use tokio::process::{Child, Command};

const ARCHIVE: &str = concat!("wholetrace-", env!("CARGO_PKG_VERSION"), ".tar.gz");

/// The page's code blocks, each with the heading above it.
pub struct DocumentationPage(VecDeque<(String, String)>);

impl DocumentationPage {
    pub fn read_page() -> Self {
        let text = fs::read_to_string(resolve_project_path("docs/getting-started.md")).unwrap();
        let (mut heading, mut blocks) = ("", VecDeque::new());
        for pair in text.split("```").collect::<Vec<_>>().as_chunks::<2>().0 {
            heading = pair[0]
                .lines()
                .filter_map(|line| line.strip_prefix("### "))
                .next_back()
                .unwrap_or(heading);
            let (_language, code) = pair[1].split_once('\n').unwrap();
            assert!(
                !code.contains("https:") && !code.contains("unset"),
                "this could reach an outside host: {code}"
            );
            blocks.push_back((heading.into(), code.into()));
        }
        Self(blocks)
    }

    /// The next block, which must be under `heading`.
    pub fn take_code_block(&mut self, heading: &str) -> String {
        let (actual_heading, code) = self.0.pop_front().expect("the page has another code block");
        assert_eq!(actual_heading, heading);
        code
    }

    pub fn assert_all_blocks_consumed(&self) {
        assert!(self.0.is_empty(), "no test runs {:#?}", self.0);
    }
}

pub struct ShellUser {
    home_directory: TempDir,
    working_directory: PathBuf,
    /// Replaces the default, hosted Glassray URL.
    glassray_url: String,
}

impl ShellUser {
    pub fn new(glassray_url: String) -> Self {
        let home_directory = TempDir::new().unwrap();
        let bin = home_directory.path().join("bin");
        fs::create_dir(&bin).unwrap();
        symlink(
            resolve_project_path("target/tools/envoy"),
            bin.join("envoy"),
        )
        .unwrap();
        // These shadow any Rust toolchain on the system.
        ["cargo", "rustc", "rustup"]
            .iter()
            .for_each(|name| symlink("/bin/false", bin.join(name)).unwrap());
        Self {
            working_directory: home_directory.path().into(),
            home_directory,
            glassray_url,
        }
    }

    /// Runs `code` in a new directory with a copy of the archive, and keeps the resulting working
    /// directory.
    pub async fn unpack_archive(&mut self, code: &str) {
        self.working_directory = TempDir::new_in(&self.home_directory).unwrap().keep();
        fs::copy(
            resolve_project_path("dist").join(ARCHIVE),
            self.working_directory.join(ARCHIVE),
        )
        .expect("run ./build.sh dist");
        self.working_directory = self.run_script(&format!("{code}pwd")).await.trim().into();
    }

    pub fn write_home_file(&self, path: &str, text: &str) {
        write_file(&self.home_directory.path().join(path), text);
    }

    /// Saves a program under the name in its first line.
    pub fn write_program_file(&self, code: &str) {
        write_file(
            &self
                .working_directory
                .join(code.lines().next().unwrap().strip_prefix("# ").unwrap()),
            code,
        );
    }

    /// Runs `code` in a new shell, without waiting.
    pub fn spawn_script(&self, code: &str) -> Terminal {
        let (home_directory, output_file) =
            (self.home_directory.path(), NamedTempFile::new().unwrap());
        let path = format!(
            "{}/bin:{}:/usr/bin:/bin",
            home_directory.display(),
            resolve_project_path("target/sdks/bin").display()
        );
        let output = || File::options().append(true).open(&output_file).unwrap();
        let mut bash = Command::new("bash");
        bash.args(["-e", "-c", code])
            .current_dir(&self.working_directory)
            .env_clear()
            .env("HOME", home_directory)
            .env("PATH", path);
        bash.env("RUNTIME_API_KEY", runtime::KEY)
            .env("GLASSRAY_URL", &self.glassray_url);
        let shell = bash
            .stdin(Stdio::null())
            .stdout(output())
            .stderr(output())
            .process_group(0)
            .spawn()
            .unwrap();
        Terminal {
            process_group: Pid::from_raw(shell.id().unwrap() as i32).unwrap(),
            shell,
            output_file,
        }
    }

    /// Runs `code`, asserts success, and returns its output.
    pub async fn run_script(&self, code: &str) -> String {
        let mut terminal = self.spawn_script(code);
        terminal.wait_for_success().await;
        terminal.read_output()
    }
}

fn write_file(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

/// Dropping it terminates every process started in it.
pub struct Terminal {
    shell: Child,
    process_group: Pid,
    output_file: NamedTempFile,
}

impl Terminal {
    pub fn read_output(&self) -> String {
        fs::read_to_string(&self.output_file).unwrap()
    }

    pub async fn wait_for_success(&mut self) {
        assert!(
            wait_until_some("the commands to exit", async || self
                .shell
                .try_wait()
                .unwrap())
            .await
            .success()
        );
    }

    pub async fn send_sigint(mut self) {
        kill_process_group(self.process_group, Signal::INT).unwrap();
        self.wait_for_success().await;
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = kill_process_group(self.process_group, Signal::KILL);
        if std::thread::panicking() {
            eprintln!("--- a terminal\n{}", self.read_output());
        }
    }
}
