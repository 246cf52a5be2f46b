//! Text that contains a fake credential, and text that only resembles one. The core's tests use
//! these too.
//!
//! Credentials are assembled at run time, so that secret scanners find none in the source.

pub struct Leak {
    pub text: String,
    /// The substring of `text` that must be redacted.
    pub secret: String,
}

/// Each template, with the number of random alphanumeric characters that replace `§`.
const LEAK_TEMPLATES: &[(&str, usize)] = &[
    ("use sk-ant-api03-§ now", 80),
    ("sk-proj-§", 60),
    ("first line\nsk-§", 48),
    ("(sk_live_§)", 24),
    ("sk_§", 32),
    ("git push with ghp_§.", 36),
    ("github_pat_§", 60),
    ("-glpat-§", 20),
    ("xoxb-1234-5678-§", 24),
    ("hf_§", 34),
    ("AIza§", 35),
    ("id AKIA§ leaked", 16),
    ("ya29.§", 60),
    ("https://hooks.slack.com/services/T01/B02/§", 24),
    ("POST https://runtime.example/v1/webhooks/§ failed", 32),
    ("got eyJhbGciOiJub25lIn0.eyJzdWIiOiJ1In0.§ back", 43),
    ("sent Bearer §", 24),
    ("sent bearer §", 24),
    (
        "-----BEGIN ¶ KEY-----\n§\nAAAA==\n-----END ¶ KEY-----\n",
        64,
    ),
    ("cut: -----BEGIN RSA ¶ KEY-----\n§", 40),
    ("connect to postgres://app:§@db:5432/shop failed", 12),
    ("redis://:§@cache", 12),
    ("amqp://app:x/§@queue/", 12),
    ("https://§@git.example/repo.git", 40),
    ("GET /find?q=1&api_key=§&page=2", 12),
    ("https://maps.example/?key=§", 20),
    ("https://files.example/a?X-Amz-Signature=§", 64),
    ("HOME=/root\nDB_PASSWORD=§\nTERM=xterm", 10),
    ("export AWS_SECRET_ACCESS_KEY=\"§\"", 40),
    ("MYSQL_PWD=a&;§", 10),
    ("SHIPPING_KEY=§", 24),
    ("Server=db;Password=§;Encrypt=true", 10),
    ("[default]\naws_secret_access_key = §\n", 40),
    ("db:\n  password: §\n", 10),
    ("- name: API_TOKEN\n  value: §\n", 10),
    ("Authorization: Basic §", 20),
    ("Authorization: Digest username=\"u\", response=\"§\"", 32),
    ("Cookie: theme=dark; sid=§\r\nHost: a", 20),
    ("curl -H 'X-Api-Key: §' https://a.example", 20),
    ("curl -u admin:§ https://a.example", 10),
    ("mysql -u root -p§ shop", 10),
    ("deploy --access-token § --force", 20),
    ("deploy --client-secret=§", 20),
    ("Your API key: §", 20),
    ("{'clientSecret': 'two words §', 'n': 1}", 10),
    ("headers={'authorization': ['§']}", 10),
    ("Error: 401 for {\"refresh_token\":\"§\"} at line 3", 10),
    ("curl -d \"{\\\"password\\\": \\\"a\\\\\\\"§\\\"}\"", 10),
    (
        "  File \"app.py\", line 3\n    login(user=\"bob\", password=\"§\")",
        10,
    ),
    ("os.environ[\"OPENAI_API_KEY\"] = \"§\"", 20),
    ("<wsse:Password>§</wsse:Password>", 10),
    ("\u{1b}[32mghp_§\u{1b}[0m", 36),
    ("- **Password:** §", 10),
    ("| user | password |\n|---|---|\n| bob | § |", 10),
    ("db:\n  password: |\n    §\n  user: bob", 10),
    (r#"[["accept","*/*"],["x-api-key","§"]]"#, 20),
    (r#"{"token":{"value":"§"}}"#, 10),
    (r#"{"headers":{"X-API-KEY":["§"]}}"#, 10),
    (r#"{"credentials": {"user": "u", "code": "§"}}"#, 10),
    (r#"{"env":[{"name":"DB_PASSWORD","value":"§"}]}"#, 10),
    (r#"["deploy","--password","§"]"#, 10),
    (r#"{"pass\u0077ord":"§"}"#, 10),
    (r#"{"url":"ftp:\/\/u:§@host"}"#, 10),
    (r#"{"body":"{\"apiKey\":\"§\"}"}"#, 10),
    (r#"{"n":1,"private_key":"§"#, 10),
];

/// Generates one sample for each kind of credential.
pub fn generate_leaks(rng: &mut fastrand::Rng) -> Vec<Leak> {
    let build_leak = |(template, length): &(&str, usize)| {
        let secret: String = "7q"
            .chars()
            .chain(std::iter::repeat_with(|| rng.alphanumeric()))
            .take(*length)
            .collect();
        let secret = if template.contains("AKIA") {
            secret.to_uppercase()
        } else {
            secret
        };
        Leak {
            text: template.replace('§', &secret).replace('¶', "PRIVATE"),
            secret,
        }
    };
    LEAK_TEMPLATES.iter().map(build_leak).collect()
}

/// `§` stands for random hex digits.
const CREDENTIAL_FREE_TEMPLATES: &[&str] = &[
    "I forgot my password. To reset a password: open Settings, then choose a new password and \
     keep it secret.",
    "The secret: nobody reads the manual. Each token is about four characters, and the bearer of \
     bad news pays.",
    "Send a Bearer token in the Authorization header, or use Basic authentication. Où est la clé \
     ? 📦",
    "Use --password to set it, and the --token flag for robots. Authorization: Bearer <token>",
    "Install sk-learn-pipelines-tutorial, then call hf_hub_download_with_retries on the task-§ \
     queue.",
    "SyntaxError: Unexpected token: identifier\n--- PASS: TestLogin2 (0.01s)\npass=12 fail=0",
    "PWD=/home/app\nOLDPWD=/tmp\nMAX_TOKENS=4096\nAPI_KEY=${API_KEY}\nTOKEN=$GITHUB_TOKEN\\
     nCACHE_KEY=§\nPASSWORD=",
    "client = OpenAI(api_key=os.environ[\"OPENAI_API_KEY\"], max_tokens=1024, token=token)",
    "def login(user: str, password: str, secret: Optional[str] = None) -> Token:\n    password = \
     input(\"Password: \")",
    "connect(password=self.password, api_key=api_key, secret=None)\nif password == \"\": raise \
     Missing()",
    "interface Login {\n  password: string;\n  token?: Token;\n}\nconst token = await getToken();",
    "headers = {\"Authorization\": f\"Bearer {token}\"}; fetch(url, { credentials: 'include' })",
    "let token = lexer.next(); let secret: Vec<u8> = Secret::new(); print(\"token: \" + token)",
    "match s { Secrets::Aes128Gcm { key } => Cookie => 0x002c } pub eq_token: Token![=], \
     dot2_token: node.dot2_token,",
    "let idToken = process.env.NPM_ID_TOKEN\nend_token = '>'\nstack = \
     sk_X509_NAME_new_null()\n`SECRET`: `secret` is read",
    "if pem.startswith(\"-----BEGIN ¶ KEY-----\"): return",
    "https://example.com:8443/a@b?page=2&key=name&pageToken=§ ssh://git@example.com/repo.git",
    "postgres://app:${DB_PASSWORD}@db/shop docker run -u 1000:1000 -p8080:80 image@sha256:§§",
    "commit §; etag: \"§\"; request_id=§; at 12:30:45 on 2027-01-02",
    r#"{"max_tokens":1024,"input_tokens":340,"token_count":12,"tokens":["a","b"],"time_to_first_token":0.3}"#,
    r#"{"id":"§","sha256":"§§","key":"orders/§","idempotency_key":"§","next_page_token":"§","token":7}"#,
    r#"{"has_password":true,"password":"","secret":null,"auth":"oauth","author":"Ann","secretary":"Bo"}"#,
    r#"{"properties":{"password":{"type":"string"},"token":{"type":"string"}},"required":["password","token"]}"#,
    r#"{ "text" : "caf\u00e9 \/ \ud83d\udce6 \"quoted\"\n", "n": 1.50e3, "password_policy": "strict" }"#,
];

/// Generates prose, code and JSON without credentials, of at least `bytes` in total.
pub fn generate_credential_free_texts(bytes: usize, rng: &mut fastrand::Rng) -> Vec<String> {
    let (mut texts, mut total_bytes) = (Vec::new(), 0);
    for template in CREDENTIAL_FREE_TEMPLATES.iter().cycle() {
        let text = template
            .replace('§', &format!("{:032x}", rng.u128(..)))
            .replace('¶', "PRIVATE");
        total_bytes += text.len();
        texts.push(text);
        if total_bytes >= bytes && texts.len() >= CREDENTIAL_FREE_TEMPLATES.len() {
            break;
        }
    }
    texts
}
