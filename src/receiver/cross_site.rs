//! Detects requests that a web page could have made. A browser reaches loopback, so a port with no
//! token needs this.
//!
//! A page cannot set `Origin`, `Host` or `Sec-Fetch-*`, and cannot remove `Accept-Language`. After
//! DNS rebinding, its `GET` is same-origin and has no `Origin` or `Sec-Fetch-*`, but `Host` is the
//! page's own domain.
//!
//! The launcher writes the same rules as Envoy routes, for the paths that the module does not
//! serve.

use std::net::Ipv4Addr;

/// The values of `Sec-Fetch-Site` for a request that a page of another origin made.
pub const CROSS_ORIGIN_SITES: [&str; 2] = ["cross-site", "same-site"];
/// How every browser's default `User-Agent` starts. A page can replace that header, so it is not
/// the only test.
pub const BROWSER_USER_AGENT_PREFIX: &str = "Mozilla/";
/// Domains that cannot be registered in the public DNS. Replicas address each other under
/// `wholetrace`.
pub const PRIVATE_DOMAINS: [&str; 5] = [
    "svc",
    "cluster.local",
    "internal",
    "home.arpa",
    "wholetrace",
];

pub const ORIGIN_MESSAGE: &str = "this port takes no requests from web pages, and this one has an \
                                  Origin or a cross-origin Sec-Fetch-Site header";
pub const HOST_MESSAGE: &str =
    "this Host header could come from DNS rebinding; use localhost or an IP address in the URL";

/// Who could make the name in a `Host` header resolve to this port.
enum HostScope {
    /// Nobody: an IP address, or a name that a browser resolves to loopback without DNS.
    Literal,
    /// The local resolver: a name with no dot, or under one of [`PRIVATE_DOMAINS`].
    Private,
    Public,
}

impl HostScope {
    fn from_authority(authority: &str) -> Self {
        let host = authority.split(':').next().unwrap_or_default();
        let host = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
        let is_subdomain_of = |domain: &str| {
            host.strip_suffix(domain)
                .is_some_and(|labels| labels.ends_with('.'))
        };
        let is_ip_address = host.starts_with('[') || host.parse::<Ipv4Addr>().is_ok();
        if is_ip_address || host == "localhost" || is_subdomain_of("localhost") {
            Self::Literal
        } else if !host.contains('.') || PRIVATE_DOMAINS.into_iter().any(is_subdomain_of) {
            Self::Private
        } else {
            Self::Public
        }
    }
}

/// Whether a page's script, form or element made the request. A link that opens a tab is allowed:
/// the page that has the link cannot read the response.
///
/// `Sec-Fetch-Mode` proves nothing, since Node's `fetch` sends it too.
pub(super) fn is_from_web_page<'a>(get_header: impl Fn(&str) -> Option<&'a str>) -> bool {
    let is_cross_origin = get_header("sec-fetch-site")
        .is_some_and(|fetch_site| CROSS_ORIGIN_SITES.contains(&fetch_site));
    let is_navigation =
        || get_header(":method") == Some("GET") && get_header("sec-fetch-dest") == Some("document");
    get_header("origin").is_some() || is_cross_origin && !is_navigation()
}

/// Whether the `Host` could be a page's own domain. A browser gets no private name either, since
/// the resolver of an untrusted network can rebind those.
pub(super) fn may_be_dns_rebinding<'a>(get_header: impl Fn(&str) -> Option<&'a str>) -> bool {
    match HostScope::from_authority(get_header(":authority").unwrap_or_default()) {
        HostScope::Literal => false,
        HostScope::Private => {
            get_header("accept-language").is_some()
                || get_header("user-agent")
                    .is_some_and(|user_agent| user_agent.starts_with(BROWSER_USER_AGENT_PREFIX))
        }
        HostScope::Public => true,
    }
}
