//! Credentials that start with their provider's prefix, and URLs that are credentials.
//!
//! Most prefixes and lengths are facts from the rules of gitleaks,
//! <https://github.com/gitleaks/gitleaks>.

use std::ops::Range;

use super::bytes::{
    SAMPLE_LENGTH, is_token_byte, is_word_byte, measure_token_without_period, take_prefix,
    take_while,
};
use super::value_class::is_generated;
use TokenBodyFormat::{FixedLength, Path, RandomText, RandomWord, Text, Uppercase, Word};

/// How much longer than its minimum a `FixedLength` body may be.
const FIXED_LENGTH_TOLERANCE: usize = 10;

/// What follows a prefix.
#[derive(Clone, Copy)]
pub(super) enum TokenBodyFormat {
    /// Letters, digits, `_` and `-`.
    Word,
    /// As `Word`, with dots and the symbols of base64 or of a path.
    Text,
    /// As `Word`, where the prefix may also begin an ordinary name such as `sk-learn`.
    RandomWord,
    /// As `Text`, with the same condition.
    RandomText,
    /// As `RandomText`, with `:` and `@`.
    Path,
    /// As `RandomWord`, of about the minimum length.
    FixedLength,
    /// Capitals and digits, of exactly the minimum length.
    Uppercase,
}

/// Each prefix, its body, and the body's minimum length, which is at most `SAMPLE_LENGTH`. Sorted
/// by bytes.
pub(super) const TOKEN_PREFIXES: &[(&str, TokenBodyFormat, usize)] = &[
    ("ABIA", Uppercase, 16),                        // AWS
    ("ABSK", RandomText, 60),                       // Amazon Bedrock
    ("ACCA", Uppercase, 16),                        // AWS
    ("AGE-SECRET-KEY-1", Word, 58),                 // age
    ("AIza", FixedLength, 30),                      // Google
    ("AKCp", RandomWord, 60),                       // Artifactory
    ("AKIA", Uppercase, 16),                        // AWS
    ("ASIA", Uppercase, 16),                        // AWS
    ("CLOJARS_", RandomWord, 60),                   // Clojars
    ("EZAK", FixedLength, 54),                      // EasyPost
    ("EZTK", FixedLength, 54),                      // EasyPost
    ("FLWSECK", RandomWord, 32),                    // Flutterwave
    ("GOCSPX-", RandomWord, 20),                    // Google
    ("GR1348941", RandomText, 20),                  // GitLab
    ("HRKU-", RandomWord, 36),                      // Heroku
    ("LTAI", FixedLength, 20),                      // Alibaba Cloud
    ("PMAK-", RandomWord, 50),                      // Postman
    ("SG.", RandomText, 24),                        // SendGrid
    ("api.telegram.org/", Path, 40),                // Telegram
    ("api/webhooks/", RandomText, 24),              // Discord
    ("api_org_", RandomWord, 16),                   // Hugging Face
    ("bedrock-api-key-", RandomText, 60),           // Amazon Bedrock
    ("dapi", FixedLength, 32),                      // Databricks
    ("dckr_pat_", Word, 20),                        // Docker
    ("doo_v1_", RandomWord, 20),                    // DigitalOcean
    ("dop_v1_", RandomWord, 20),                    // DigitalOcean
    ("dor_v1_", RandomWord, 20),                    // DigitalOcean
    ("dp.ct.", RandomText, 40),                     // Doppler
    ("dp.pt.", RandomText, 40),                     // Doppler
    ("dp.sa.", RandomText, 40),                     // Doppler
    ("dp.st.", RandomText, 40),                     // Doppler
    ("dt0c01.", RandomText, 60),                    // Dynatrace
    ("duffel_live_", RandomWord, 40),               // Duffel
    ("duffel_test_", RandomWord, 40),               // Duffel
    ("eyJrIjoi", RandomText, 32),                   // Grafana
    ("fio-u-", RandomWord, 60),                     // Frame.io
    ("fm1a_", RandomText, 43),                      // Fly.io
    ("fm1r_", RandomText, 43),                      // Fly.io
    ("fm2_", RandomText, 43),                       // Fly.io
    ("fo1_", RandomText, 43),                       // Fly.io
    ("gho_", Word, 20),                             // GitHub
    ("ghp_", Word, 20),                             // GitHub
    ("ghr_", Word, 20),                             // GitHub
    ("ghs_", Word, 20),                             // GitHub
    ("ghu_", Word, 20),                             // GitHub
    ("github_pat_", Word, 20),                      // GitHub
    ("glagent-", RandomText, 20),                   // GitLab
    ("glc_", RandomText, 32),                       // Grafana
    ("glcbt-", RandomText, 20),                     // GitLab
    ("gldt-", RandomText, 20),                      // GitLab
    ("glffct-", RandomText, 20),                    // GitLab
    ("glft-", RandomText, 20),                      // GitLab
    ("glimt-", RandomText, 20),                     // GitLab
    ("gloas-", RandomText, 20),                     // GitLab
    ("glpat-", Text, 20),                           // GitLab
    ("glptt-", RandomText, 20),                     // GitLab
    ("glrt-", RandomText, 20),                      // GitLab
    ("glsa_", RandomText, 32),                      // Grafana
    ("glsoat-", RandomText, 20),                    // GitLab
    ("gsk_", RandomWord, 16),                       // Groq
    ("hf_", RandomWord, 16),                        // Hugging Face
    ("hooks.slack.com/services/", RandomText, 24),  // Slack
    ("hooks.slack.com/triggers/", RandomText, 24),  // Slack
    ("hooks.slack.com/workflows/", RandomText, 24), // Slack
    ("hvb.", RandomText, 24),                       // Vault
    ("hvs.", RandomText, 24),                       // Vault
    ("ico-", FixedLength, 32),                      // Infracost
    ("lin_api_", RandomWord, 20),                   // Linear
    ("lsv2_", RandomWord, 16),                      // LangSmith
    ("npm_", RandomWord, 36),                       // npm
    ("ntn_", RandomWord, 20),                       // Notion
    ("nvapi-", RandomWord, 16),                     // NVIDIA
    ("ops_eyJ", RandomText, 60),                    // 1Password
    ("p8e-", RandomWord, 32),                       // Adobe
    ("pcsk_", RandomWord, 16),                      // Pinecone
    ("pnu_", RandomWord, 36),                       // Prefect
    ("pplx-", RandomWord, 16),                      // Perplexity
    ("pscale_oauth_", RandomText, 32),              // PlanetScale
    ("pscale_pw_", RandomText, 32),                 // PlanetScale
    ("pscale_tkn_", RandomText, 32),                // PlanetScale
    ("pul-", RandomWord, 40),                       // Pulumi
    ("pylf_v", RandomWord, 16),                     // Pydantic Logfire
    ("pypi-", RandomWord, 36),                      // PyPI
    ("r8_", RandomWord, 16),                        // Replicate
    ("rdme_", RandomWord, 60),                      // ReadMe
    ("rk_live_", Word, 8),                          // Stripe
    ("rk_prod_", Word, 8),                          // Stripe
    ("rk_test_", Word, 8),                          // Stripe
    ("rubygems_", RandomWord, 48),                  // RubyGems
    ("sgp_", RandomWord, 40),                       // Sourcegraph
    ("sha256~", RandomWord, 43),                    // OpenShift
    ("shippo_live_", RandomWord, 40),               // Shippo
    ("shippo_test_", RandomWord, 40),               // Shippo
    ("shpat_", RandomWord, 20),                     // Shopify
    ("shpca_", RandomWord, 20),                     // Shopify
    ("shppa_", RandomWord, 20),                     // Shopify
    ("shpss_", RandomWord, 20),                     // Shopify
    ("sk-", RandomWord, 16),                        // OpenAI, and the many that copy its prefix
    ("sk-ant-", Word, 8),                           // Anthropic
    ("sk-proj-", Word, 8),                          // OpenAI
    ("sk_", RandomWord, 16),                        // OpenAI, and the many that copy its prefix
    ("sk_live_", Word, 8),                          // Stripe
    ("sk_prod_", Word, 8),                          // Stripe
    ("sk_test_", Word, 8),                          // Stripe
    ("sm_aat_", RandomWord, 16),                    // SettleMint
    ("sm_pat_", RandomWord, 16),                    // SettleMint
    ("sm_sat_", RandomWord, 16),                    // SettleMint
    ("sntrys_", RandomText, 60),                    // Sentry
    ("sntryu_", RandomText, 60),                    // Sentry
    ("sq0atp-", RandomWord, 22),                    // Square
    ("tk-us-", RandomWord, 48),                     // Scalingo
    ("tvly-", RandomWord, 16),                      // Tavily
    ("v1/artifact-links/", RandomText, 16),         // Older Runtimes
    ("v1/file-links/", RandomText, 16),             // The Runtime
    ("v1/webhooks/", RandomText, 16),               // Older Runtimes
    ("webhookb2/", Path, 60),                       // Microsoft Teams
    ("whsec_", Word, 8),                            // Stripe
    ("xai-", RandomWord, 16),                       // xAI
    ("xapp-", RandomWord, 10),                      // Slack
    ("xkeysib-", RandomWord, 60),                   // Brevo
    ("xoxa-", RandomWord, 10),                      // Slack
    ("xoxb-", RandomWord, 10),                      // Slack
    ("xoxe-", RandomWord, 10),                      // Slack
    ("xoxe.", RandomText, 24),                      // Slack
    ("xoxp-", RandomWord, 10),                      // Slack
    ("xoxr-", RandomWord, 10),                      // Slack
    ("xoxs-", RandomWord, 10),                      // Slack
    ("ya29.", RandomText, 24),                      // Google
];

/// The first three bytes of each of `TOKEN_PREFIXES`, for a binary search.
#[expect(clippy::indexing_slicing, reason = "it runs at compile time")]
static SORT_KEYS: [u32; TOKEN_PREFIXES.len()] = {
    let mut sort_keys = [0; TOKEN_PREFIXES.len()];
    let mut index = 0;
    while index < sort_keys.len() {
        sort_keys[index] = build_sort_key(TOKEN_PREFIXES[index].0.as_bytes());
        assert!(
            index == 0 || sort_keys[index - 1] <= sort_keys[index],
            "PREFIXES must be sorted"
        );
        index += 1;
    }
    sort_keys
};

const fn build_sort_key(text: &[u8]) -> u32 {
    match *text {
        [byte_0, byte_1, byte_2, ..] => u32::from_be_bytes([0, byte_0, byte_1, byte_2]),
        _ => 0,
    }
}

/// Returns the range of the credential that starts `text`. A URL keeps its prefix.
pub(super) fn find_prefixed_token(text: &[u8]) -> Option<Range<usize>> {
    let sort_key = build_sort_key(text);
    let mut candidates = TOKEN_PREFIXES
        .get(SORT_KEYS.partition_point(|key| *key < sort_key)..)?
        .iter()
        .take_while(|(prefix, ..)| build_sort_key(prefix.as_bytes()) == sort_key);
    candidates.find_map(|(prefix, body_format, min_length)| {
        let rest = text.strip_prefix(prefix.as_bytes())?;
        let is_in_body = |byte: u8| match body_format {
            Word | RandomWord | FixedLength | Uppercase => is_word_byte(byte),
            Text | RandomText => is_token_byte(byte),
            Path => is_token_byte(byte) || byte == b':' || byte == b'@',
        };
        let sample = take_while(take_prefix(rest, SAMPLE_LENGTH), is_in_body);
        let excess_length = sample.len().checked_sub(*min_length)?;
        let is_match = match body_format {
            Word | Text => true,
            RandomWord | RandomText | Path => is_generated(sample),
            FixedLength => excess_length <= FIXED_LENGTH_TOLERANCE && is_generated(sample),
            Uppercase => {
                excess_length == 0
                    && sample
                        .iter()
                        .all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9'))
            }
        };
        let start_offset = if prefix.ends_with('/') {
            prefix.len()
        } else {
            0
        };
        is_match.then(|| {
            start_offset..prefix.len() + measure_token_without_period(take_while(rest, is_in_body))
        })
    })
}
