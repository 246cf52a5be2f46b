//! The command line.

use std::str::FromStr;

use crate::rows::{self, Row};

pub const USAGE: &str = "usage: ./build.sh bench [OPTION...] [ROW...]

  --runs N    runs of each trial (3)
  --quick     one run
  --seed N    the input's seed (1)
  --scale X   the input's size, as a multiple of the default (1)";

pub struct BenchOptions {
    pub rows: Vec<Row>,
    pub run_count: usize,
    pub seed: u64,
    pub scale: f64,
}

impl BenchOptions {
    /// Returns `None` for `--help`.
    pub fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Option<Self>, String> {
        let mut options = Self {
            rows: rows::list_rows(),
            run_count: 3,
            seed: 1,
            scale: 1.0,
        };
        let mut names = Vec::new();
        while let Some(argument) = arguments.next() {
            match argument.as_str() {
                "--help" | "-h" => return Ok(None),
                "--quick" => options.run_count = 1,
                "--runs" => options.run_count = parse_number(&argument, arguments.next())?,
                "--seed" => options.seed = parse_number(&argument, arguments.next())?,
                "--scale" => options.scale = parse_number(&argument, arguments.next())?,
                name if options.rows.iter().any(|row| row.name == name) => names.push(argument),
                _ => return Err(format!("no row or option is named '{argument}'")),
            }
        }
        if options.run_count == 0 || !(0.001..=100.0).contains(&options.scale) {
            return Err("--runs must be at least 1, and --scale from 0.001 to 100".into());
        }
        options
            .rows
            .retain(|row| names.is_empty() || names.iter().any(|name| name == row.name));
        Ok(Some(options))
    }
}

fn parse_number<T: FromStr>(option: &str, text: Option<String>) -> Result<T, String> {
    text.and_then(|text| text.parse().ok())
        .ok_or_else(|| format!("{option} takes a number"))
}
