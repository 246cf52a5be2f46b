//! Distinguishes a certificate failure from a closed port. Newer Envoys hide the cause from the
//! module, but count it.

use wholetrace::admin::check::{
    BAD_CERTIFICATE_MESSAGE, CheckTarget, Findings, TLS_FAILURE_MESSAGE,
};

/// Rewrites the TLS messages of `findings`. `before` and `after` are scrapes of `/metrics` around
/// the check.
pub fn attribute_tls_failures(findings: &mut Findings, before: &str, after: &str) {
    for finding in &mut findings.checks {
        let cluster = match finding.target {
            CheckTarget::Ingest => "glassray",
            CheckTarget::Journal => "journal",
            CheckTarget::Runtime | CheckTarget::Assemblers | CheckTarget::Settings => continue,
        };
        if count_verify_failures(after, cluster) > count_verify_failures(before, cluster) {
            finding.message = finding
                .message
                .replace(TLS_FAILURE_MESSAGE, BAD_CERTIFICATE_MESSAGE);
        }
    }
}

fn count_verify_failures(scrape: &str, cluster: &str) -> u64 {
    let label = format!("envoy_cluster_name=\"{cluster}\"");
    let samples = scrape
        .lines()
        .filter(|line| line.starts_with("envoy_cluster_ssl_fail_verify") && line.contains(&label));
    samples
        .filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok())
        .sum()
}
