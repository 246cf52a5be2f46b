//! The table and the chart.

use crate::figures::compute_quantile;
use crate::rows::{Row, RowTarget};

pub struct RowResult<'a> {
    pub row: &'a Row,
    /// One value for each run.
    pub measured: Vec<f64>,
    pub baseline: Vec<f64>,
}

impl RowResult<'_> {
    fn compute_medians(&self) -> (f64, f64) {
        (
            compute_quantile(&self.measured, 0.5),
            compute_quantile(&self.baseline, 0.5),
        )
    }

    fn compute_ratio(&self) -> f64 {
        let (measured, baseline) = self.compute_medians();
        measured / baseline
    }

    /// The ratio at which the target is exactly met.
    fn compute_target_ratio(&self) -> Option<f64> {
        match self.row.target {
            RowTarget::None => None,
            RowTarget::MaxRatio(ratio) => Some(ratio),
            RowTarget::MaxDifference(margin) => Some(1.0 + margin / self.compute_medians().1),
            RowTarget::MaxValue(limit) | RowTarget::MinValue(limit) => {
                Some(limit / self.compute_medians().1)
            }
        }
    }

    fn is_target_met(&self) -> Option<bool> {
        self.compute_target_ratio()
            .map(|target_ratio| match self.row.target {
                RowTarget::MinValue(_) => self.compute_ratio() >= target_ratio,
                _ => (0.0..=target_ratio).contains(&self.compute_ratio()),
            })
    }
}

fn format_number(value: f64) -> String {
    let decimals = if value >= 100.0 {
        0
    } else if value >= 10.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}

pub fn render_table(outcomes: &[RowResult]) -> String {
    let mut table = String::from(
        "| Row | Measured | wholetrace | Beside | Ratio | Its range | Target \
         |\n|---|---|--:|--:|--:|--:|---|\n",
    );
    for outcome in outcomes {
        let Row {
            name,
            description,
            unit,
            baseline_label,
            ..
        } = outcome.row;
        let (measured, baseline) = outcome.compute_medians();
        let ratios: Vec<_> = outcome
            .measured
            .iter()
            .zip(&outcome.baseline)
            .map(|(measured, baseline)| measured / baseline)
            .collect();
        let verdict = if outcome.is_target_met() == Some(true) {
            "met"
        } else {
            "**missed**"
        };
        let target = match outcome.row.target {
            RowTarget::None => String::new(),
            RowTarget::MaxRatio(ratio) => format!("at most {ratio:.2}: {verdict}"),
            RowTarget::MaxDifference(margin) => format!("at most {margin} {unit} more: {verdict}"),
            RowTarget::MaxValue(limit) => format!("at most {limit} {unit}: {verdict}"),
            RowTarget::MinValue(limit) => format!("at least {limit} {unit}: {verdict}"),
        };
        let [measured, baseline, ratio, min_ratio, max_ratio] = [
            measured,
            baseline,
            outcome.compute_ratio(),
            compute_quantile(&ratios, 0.0),
            compute_quantile(&ratios, 1.0),
        ]
        .map(format_number);
        table += &format!(
            "| `{name}` | {description} | {measured} {unit} | {baseline_label}: {baseline} {unit} \
             | {ratio} | {min_ratio}–{max_ratio} | {target} |\n"
        );
    }
    table
}

/// Draws bars from ratio 1 on a logarithmic axis, so that ratios 0.5 and 2 have equal lengths.
pub fn render_chart(outcomes: &[RowResult]) -> String {
    const MAX_LOG2_RATIO: f64 = 4.0;
    const WIDTH: u32 = 900;
    const ROW_HEIGHT: usize = 24;
    // The other targets are not ratios.
    let is_ratio = |outcome: &&RowResult| {
        matches!(outcome.row.target, RowTarget::None | RowTarget::MaxRatio(_))
    };
    let outcomes: Vec<_> = outcomes.iter().filter(is_ratio).collect();
    let x = |ratio: f64| {
        (640.0
            + ratio
                .max(f64::MIN_POSITIVE)
                .log2()
                .clamp(-MAX_LOG2_RATIO, MAX_LOG2_RATIO)
                * 50.0)
            .round()
    };
    let top = 56;
    let baseline_x = x(1.0);
    let bottom = top + outcomes.len() * ROW_HEIGHT;
    let mut shapes = vec![
        r##"<rect width="100%" height="100%" fill="#fff"/>"##.to_owned(),
        r#"<text x="12" y="24" font-size="15" font-weight="bold">wholetrace's cost as a ratio. Further left is better; a black mark is the target.</text>"#.to_owned(),
    ];
    for (ratio, label) in [
        (0.0625, "1/16"),
        (0.25, "1/4"),
        (1.0, "1"),
        (4.0, "4"),
        (16.0, "16"),
    ] {
        let x = x(ratio);
        shapes.push(format!(r##"<path d="M{x} {top}V{bottom}" stroke="#d0d7de"/><text x="{x}" y="48" text-anchor="middle">{label}</text>"##));
    }
    for (index, outcome) in outcomes.iter().enumerate() {
        let y = top + index * ROW_HEIGHT;
        let end = x(outcome.compute_ratio());
        let ratio = format_number(outcome.compute_ratio());
        let left = end.min(baseline_x);
        let width = (end - baseline_x).abs().max(1.0);
        let fill =
            outcome.is_target_met().map_or(
                "#8c959f",
                |is_met| if is_met { "#0969da" } else { "#d1242f" },
            );
        let Row {
            description,
            baseline_label,
            ..
        } = outcome.row;
        shapes.push(format!(
            r##"<g transform="translate(0 {y})"><text x="12" y="16">{description} <tspan fill="#59636e">/ {baseline_label}</tspan></text><rect x="{left}" y="5" width="{width}" height="14" fill="{fill}"/><text x="888" y="16" text-anchor="end">{ratio}</text></g>"##
        ));
        shapes.extend(outcome.compute_target_ratio().map(|target_ratio| {
            format!(
                r##"<path d="M{} {}v20" stroke="#000" stroke-width="2"/>"##,
                x(target_ratio),
                y + 2
            )
        }));
    }
    let height = bottom + 12;
    let shapes = shapes.join("\n");
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{height}\" \
         viewBox=\"0 0 {WIDTH} {height}\" font-family=\"sans-serif\" font-size=\"13\" \
         fill=\"#1f2328\">\n{shapes}\n</svg>\n"
    )
}
