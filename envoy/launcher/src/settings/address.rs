//! Hosts and URLs, as Envoy's clusters need them.

use std::fmt;
use std::net::Ipv6Addr;

use hyper::Uri;

#[derive(Clone, Debug, PartialEq)]
pub struct Address {
    /// A name or an IP address, with no brackets.
    pub host: String,
    pub port: u16,
}

impl Address {
    /// `host:port`, or `host` alone when there is a default port.
    pub fn parse(text: &str, default_port: Option<u16>) -> Option<Self> {
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok().filter(|port| *port > 0)?),
            None => (text, default_port?),
        };
        let is_name = !host.is_empty()
            && host
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        let host = match is_name {
            true => host.to_owned(),
            false => host
                .strip_prefix('[')?
                .strip_suffix(']')?
                .parse::<Ipv6Addr>()
                .ok()?
                .to_string(),
        };
        Some(Self { host, port })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(f, "[{host}]:{port}")
        } else {
            write!(f, "{host}:{port}")
        }
    }
}

/// An `http` or `https` URL with no user, password or query, so it is safe to log.
#[derive(Clone, Debug, PartialEq)]
pub struct Url {
    text: String,
    pub is_tls: bool,
    pub address: Address,
    pub has_path: bool,
}

impl Url {
    pub fn parse(text: &str) -> Option<Self> {
        let is_plain = text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"._~%/-:[]".contains(&byte));
        let uri: Uri = text.parse().ok().filter(|_| is_plain)?;
        let (is_tls, port) = match uri.scheme_str()? {
            "http" => (false, 80),
            "https" => (true, 443),
            _ => return None,
        };
        let address = Address::parse(uri.authority()?.as_str(), Some(port))?;
        Some(Self {
            text: text.trim_end_matches('/').into(),
            is_tls,
            address,
            has_path: uri.path() != "/",
        })
    }

    /// The scheme and authority of one of the configuration's URLs.
    pub fn from_origin(url: &wholetrace::config::Url) -> Option<Self> {
        Self::parse(&format!(
            "{}://{}",
            url.to_string().split_once("://")?.0,
            url.authority
        ))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn url_parses_host_and_port() {
        for (text, host, port) in [
            ("https://app.glassray.ai", "app.glassray.ai", 443),
            ("http://runtime_1/", "runtime_1", 80),
            ("https://localhost:5899/v1/traces", "localhost", 5899),
            ("http://[::1]", "::1", 80),
            ("http://[::1]:4000", "::1", 4000),
        ] {
            assert_eq!(
                Url::parse(text).unwrap().address,
                Address {
                    host: host.into(),
                    port
                },
                "{text}"
            );
        }
    }

    #[test]
    fn invalid_url_is_rejected() {
        for text in [
            "a.example",
            "ftp://a",
            "http://",
            "http://a:0",
            "http://a:65536",
            "http://u:p@a",
            "http://a/?k=v",
        ] {
            assert_eq!(Url::parse(text), None, "{text}");
        }
    }
}
