//! The measurements of a trial, and their statistics.

use std::collections::BTreeMap;

pub type Measurements = BTreeMap<&'static str, f64>;

pub fn compute_quantile(values: &[f64], fraction: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let fractional_index = (sorted.len() - 1) as f64 * fraction;
    f64::midpoint(
        sorted[fractional_index.floor() as usize],
        sorted[fractional_index.ceil() as usize],
    )
}
