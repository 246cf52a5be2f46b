//! A trace drawn in the terminal.

use stand_ins::glassray::StoredTrace;
use stand_ins::otlp::{Span, to_hex};

const BAR_WIDTH: u64 = 36;

pub fn print_waterfall(trace: &StoredTrace) {
    let root = trace.root().expect("a shaped trace has a root");
    println!("  {:<16}{}", "trace", to_hex(&trace.id));
    for key in [
        "glassray.agent",
        "session.id",
        "input.value",
        "output.value",
    ] {
        println!(
            "  {key:<16}{}",
            trace.get_tag(key).as_str().unwrap_or("none")
        );
    }
    println!("  {:<16}${:.6}\n", "cost", trace.sum_cost());
    let start = trace
        .spans
        .iter()
        .map(|span| span.start_time_unix_nano)
        .min()
        .unwrap_or_default();
    let end = trace
        .spans
        .iter()
        .map(|span| span.end_time_unix_nano)
        .max()
        .unwrap_or_default();
    let to_column = |time: u64| ((time - start) * BAR_WIDTH / (end - start)) as usize;
    let mut pending: Vec<(&Span, usize)> = vec![(root, 0)];
    while let Some((span, depth)) = pending.pop() {
        let start_column = to_column(span.start_time_unix_nano);
        let end_column = to_column(span.end_time_unix_nano);
        let name = format!("{}{}", "  ".repeat(depth), span.name);
        let bar = format!(
            "{}{}",
            " ".repeat(start_column),
            "█".repeat((end_column - start_column).max(1))
        );
        let millis = (span.end_time_unix_nano - span.start_time_unix_nano) / 1_000_000;
        println!(
            "  {name:<42}{bar:<width$}{millis:>6} ms",
            width = BAR_WIDTH as usize
        );
        let mut children: Vec<_> = trace
            .spans
            .iter()
            .filter(|child| child.parent_span_id == span.span_id)
            .collect();
        children.sort_by_key(|child| child.start_time_unix_nano);
        pending.extend(children.into_iter().rev().map(|child| (child, depth + 1)));
    }
}
