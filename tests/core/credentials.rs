//! The forms of credential that are replaced, and the ordinary values that are not.
//!
//! A file in `corpus/` has a preamble and then its cases. A case is a line `=== name`, or `=== name
//! @ attribute.key`, and the lines of its value. In a value:
//!
//! - `‹hex 32›` is that many random characters, so that the repository holds nothing that looks
//!   like a credential. `‹›` is no character, and divides a literal that a scanner would report.
//! - `«…»` encloses what must not be sent.
//! - `␛` is the escape character.

use serde_json::json;
use wholetrace::redaction::MARKER;

use crate::redaction::{
    build_redaction_settings, iter_json_nestings, redact_text, redact_value, to_otlp_value,
};
use crate::spans::{Value, build_string_value};

/// Number of seeds per case. A case is correct only if it passes with every seed.
const SEED_COUNT: u64 = 5;
/// A secret has leaked if this many of its consecutive bytes are in the output.
const LEAK_LENGTH: usize = 6;

struct CorpusCase {
    name: &'static str,
    key: &'static str,
    template: &'static str,
}

fn parse_corpus(corpus: &'static str) -> Vec<CorpusCase> {
    let parse_case = |case: &'static str| {
        let (heading, template) = case.split_once('\n').unwrap();
        let (name, key) = heading.split_once(" @ ").unwrap_or((heading, "note"));
        CorpusCase {
            name,
            key,
            template,
        }
    };
    corpus
        .trim_end()
        .split("\n=== ")
        .skip(1)
        .map(parse_case)
        .collect()
}

fn generate_random_text(specification: &str, rng: &mut fastrand::Rng) -> String {
    const ALPHANUMERIC: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";
    if specification.is_empty() {
        return String::new();
    }
    if specification == "uuid" {
        return [8, 4, 4, 4, 12]
            .map(|length| generate_random_text(&format!("hex {length}"), rng))
            .join("-");
    }
    let (alphabet_name, length) = specification.split_once(' ').unwrap();
    let alphabet = match alphabet_name {
        "digits" => "0123456789".to_owned(),
        "hex" => "0123456789abcdef".to_owned(),
        "base32" => "ABCDEFGHIJKLMNOPQRSTUVWXYZ234567".to_owned(),
        "alnum" => ALPHANUMERIC.to_owned(),
        "base64" => format!("{ALPHANUMERIC}+/"),
        "base64url" => format!("{ALPHANUMERIC}-_"),
        _ => panic!("unknown alphabet {alphabet_name}"),
    };
    (0..length.parse().unwrap())
        .map(|_| char::from(rng.choice(alphabet.bytes()).unwrap()))
        .collect()
}

/// Returns the value that `template` describes, and the secrets in it.
fn expand_template(template: &str, seed: u64) -> (String, Vec<String>) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut marked_text = String::new();
    for (index, part) in template.replace('␛', "\x1b").split(['‹', '›']).enumerate() {
        if index % 2 == 0 {
            marked_text.push_str(part);
        } else {
            marked_text.push_str(&generate_random_text(part, &mut rng));
        }
    }
    let secrets = marked_text
        .split(['«', '»'])
        .skip(1)
        .step_by(2)
        .map(str::to_owned)
        .collect();
    (marked_text.replace(['«', '»'], ""), secrets)
}

/// Returns the output for the first seed with which a secret leaks, or a value with no secret
/// changes.
fn find_incorrect_output(case: &CorpusCase) -> Option<String> {
    let settings = build_redaction_settings(json!({}));
    (0..SEED_COUNT).find_map(|seed| {
        let (input, secrets) = expand_template(case.template, seed);
        let Value::StringValue(output) =
            redact_value(case.key, build_string_value(&input), &settings)
        else {
            panic!("expected a string value")
        };
        let has_leaked = |secret: &String| {
            let mut fragments = secret.as_bytes().windows(LEAK_LENGTH.min(secret.len()));
            fragments.any(|fragment| memchr::memmem::find(output.as_bytes(), fragment).is_some())
        };
        let is_incorrect = if secrets.is_empty() {
            output != input
        } else {
            secrets.iter().any(has_leaked)
        };
        is_incorrect.then_some(output)
    })
}

/// Prints each wrong case and the rate, which `--nocapture` shows.
fn assert_correct_rate(corpus: &'static str, case_count: usize, minimum_percent: usize) {
    let cases = parse_corpus(corpus);
    assert_eq!(cases.len(), case_count);
    let mut correct_count = 0;
    for case in &cases {
        match find_incorrect_output(case) {
            Some(output) => println!("incorrect output for case {}: {output:?}", case.name),
            None => correct_count += 1,
        }
    }
    println!("{correct_count} of {case_count} cases are correct");
    assert!(
        correct_count * 100 >= minimum_percent * case_count,
        "expected {minimum_percent}% to be correct"
    );
}

#[test]
fn corpus_credentials_are_redacted() {
    assert_correct_rate(include_str!("corpus/credentials.txt"), 100, 90);
}

#[test]
fn corpus_non_secret_values_are_unchanged() {
    assert_correct_rate(include_str!("corpus/ordinary.txt"), 100, 97);
}

/// The holdout sets were written after the detector, so they estimate its rates on new input. Each
/// minimum is the measured rate.
#[test]
fn holdout_rates_do_not_regress() {
    assert_correct_rate(include_str!("corpus/credentials-holdout.txt"), 40, 82);
    assert_correct_rate(include_str!("corpus/ordinary-holdout.txt"), 40, 92);
}

/// Asserts that exactly the text that each template encloses is replaced, in plain text and at each
/// JSON nesting depth.
fn assert_exact_outputs(templates: &[&str]) {
    let settings = build_redaction_settings(json!({}));
    let mut incorrect_outputs = Vec::new();
    for template in templates {
        let (input, secrets) = expand_template(template, 1);
        let expected = secrets
            .iter()
            .fold(input.clone(), |text, secret| text.replace(secret, MARKER));
        let outputs = iter_json_nestings(&input).map(|input| redact_text(&input, &settings));
        incorrect_outputs.extend(
            outputs
                .zip(iter_json_nestings(&expected))
                .find(|(output, expected)| output != expected),
        );
    }
    assert_eq!(incorrect_outputs, []);
}

#[test]
fn terminal_escapes_hide_no_credential() {
    assert_exact_outputs(&[
        "␛[32m«ghp_‹alnum 36›»␛[0m done",
        "saved␛[38:5:2m«ghp_‹alnum 36›»",
        "␛(B«ghp_‹alnum 36›»",
        "[32m«ghp_‹alnum 36›»[0m",
        "␛[01;31m␛[K«ghp_␛[m␛[K‹alnum 36›» and ␛[1mtoken␛[0m=«‹hex 20›»",
        "DB_␛[31mPASS␛(B␛[mWORD=«swordfish»",
        r"password=\033[32m«swordfish»\033[0m",
        r"got '\\u001b[1mtoken:\\u001b[0m «‹hex 20›»'",
        "␛]8;;https://a.example/?token=«‹hex 20›»␛\\link",
    ]);
}

#[test]
fn known_syntax_hides_plain_words() {
    assert_exact_outputs(&[
        "1. **Admin password:** «swordfish»",
        "<b>Password</b>: «swordfish»",
        "a:\n  password: |-\n    «first\n\n    second»\n  user: bob",
        "ENV DB_PASSWORD «swordfish»\nUSER app",
        "CREATE USER a WITH PASSWORD '«two words»';",
        "create user 'a'@'%' identified by '«swordfish»';",
        "INSERT INTO users (name, password, at) VALUES ('a,b', '«salmon»', now()), ('c', \
         '«trout»', f(1, 2));",
        "<password><![CDATA[«swordfish»]]></password>",
        "<input name=\"password\" type=\"text\" value=\"«swordfish»\">",
        "{\"Name\":\"/db/password\",\"Type\":\"SecureString\",\"Value\":\"«swordfish»\"}",
        "redis-cli -h cache -a «swordfish» ping",
    ]);
}

#[test]
fn string_constructors_hide_no_credential() {
    assert_exact_outputs(&[
        r#"Config { password: Some("«swordfish»"), port: Some("80") }"#,
        r#"api_key: Some(String::from("«‹hex 20›»"))"#,
        "password = SecretStr('«swordfish»')",
        r#"String password = new String("«swordfish»");"#,
        r#"secret := []byte("«swordfish»")"#,
        r#"SecretAccessKey: aws.String("«‹alnum 40›»"),"#,
        r#"password=Optional.of("«swordfish»")"#,
        "password: Some(password.into())",
        "password = SecretStr('${PASSWORD}')",
        r#"password = getenv("DB_LOGIN")"#,
        r#"api_key = bytes.toString("base64")"#,
        r#"token = Token::new("identifier")"#,
    ]);
}

#[test]
fn preshared_keys_are_redacted() {
    assert_exact_outputs(&[
        "wpa_psk=«swordfish»",
        "PresharedKey = «‹alnum 43›=»",
        "key_mgmt=WPA-PSK\nupskill=evening",
    ]);
}

#[test]
fn other_punctuation_hides_generated_values() {
    assert_exact_outputs(&[
        "db.password.eu=«‹hex 20›»\nsrc/token.py:41:abc123def456ghi789",
        "|password|«hunter2secret»|",
        "password → «river-stone-42»",
        "<dt>API key</dt>\n<dd>«‹hex 20›»</dd>",
        "## Password\n\n«‹hex 20›»\n",
        "The password for admin is «Summer2024».",
        "{&quot;token&quot;:&quot;«‹hex 20›»&quot;}",
        "?next=%2Fa%3Fpassword%3D«‹hex 20›»%26b",
        "api_keys:\n  - «‹hex 24›\n  - ‹hex 24›»\nport: 80",
        "user,password,note\na,«‹hex 12›»,\"x, y\"\nb,«‹hex 13›»,z\n\nc,kept123,z",
        "SSN «123-45-6789», credit card: «4111 1111 ‹›1111 1111»",
        "echo $PASSWORD | base64 > out/file1.txt",
        "docker login -u ci && mkdir -p build/out2",
        "Failed to refresh token for request: ‹uuid›",
        "| Password | Required |\n| Region1a | anywhere |",
    ]);
}

#[test]
fn base64_data_is_unchanged() {
    assert_exact_outputs(&[
        "‹base64 200›/AIza‹alnum 35›/‹base64 200›",
        "‹base64 200›+ABSK‹base64 200›",
        "‹base64 200›/AIza‹alnum 35›==",
        "‹base64 76›\nAIza‹alnum 35›+‹base64 36›\n‹base64 76›",
        "https://a.example/v1/projects/‹alnum 20›/keys/«AIza‹alnum 35›»",
        "?next=%2Flinks%2F«eyJ‹alnum 150›.eyJ‹alnum 40›.‹alnum 40›»",
        "?next=%2Fa%3D«ABSK‹alnum 120›»",
        "‹base64 76›\n«AIza‹alnum 35›»\n",
    ]);
}

#[test]
fn ambiguous_keys_hide_only_unusual_values() {
    let settings = build_redaction_settings(json!({}));
    let non_secret_values = json!([
        "Yes",
        "USDC",
        "pending review",
        "not_required",
        "2026-03-02T10:11:12Z",
        "1200",
        12
    ]);
    let edge_case_values = json!([
        "abc123",
        "qXzTbWkR",
        "Bearer letters",
        "sid=a; theme=dark",
        "user:phrase"
    ]);
    for key in [
        "token",
        "prior_authorization",
        "cookies",
        "credentials",
        "base_token",
    ] {
        for (values, is_hidden) in [(&non_secret_values, false), (&edge_case_values, true)] {
            for value in values.as_array().unwrap() {
                let input = json!({key: value});
                let expected = if is_hidden {
                    json!({key: MARKER})
                } else {
                    input.clone()
                };
                assert_eq!(
                    redact_value("args", to_otlp_value(&input), &settings),
                    to_otlp_value(&expected),
                    "{input}"
                );
                assert_eq!(
                    redact_text(&input.to_string(), &settings),
                    expected.to_string()
                );
            }
        }
    }
}

#[test]
fn ambiguous_keys_apply_to_nested_values() {
    let build_text = |secret| {
        to_otlp_value(
            &json!({"token": {"symbol": "USDC", "value": secret}, "cookies": ["oat", secret]}),
        )
    };
    assert_eq!(
        redact_value(
            "args",
            build_text("abc123"),
            &build_redaction_settings(json!({}))
        ),
        build_text(MARKER)
    );
    assert_exact_outputs(&[
        r#"{"token":{"symbol":"USDC","address":"0x‹hex 40›","decimals":6},"hash":"‹hex 40›"}"#,
        r#"{"cookies":[{"name":"sid","secure":true,"value":"«‹hex 20›»"}],"hash":"‹hex 40›"}"#,
    ]);
}
