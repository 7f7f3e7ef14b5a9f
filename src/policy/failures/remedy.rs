//! Failures of the set-up, which no retry can mend, and what does.

/// The one such failure that comes of a flag alone, whatever the host.
pub const NO_ARRAY: &str = "no array at --bulk-reply";

/// What a failure may say, in lower case, and the fix.
const REMEDIES: [(&[&str], &str); 7] = [
    (
        &["unknownissuer", "causedasendentity", "no ca certificates"],
        "the server's certificate is from an authority that is not trusted here; give that authority, or the certificate itself, as --ca-cert",
    ),
    (
        &["certificate not valid for name", "notvalidforname"],
        "the server's certificate is for another name; put that name in the URL",
    ),
    (
        &["certificate expired", "certificate not valid yet"],
        "the server's certificate is out of date; check this machine's clock, or have the certificate renewed",
    ),
    (
        &[
            "proxy authentication required",
            "proxy authorization required",
        ],
        "the proxy wants a login; set HTTPS_PROXY and HTTP_PROXY to http://USER:PASSWORD@HOST:PORT",
    ),
    (
        &["unsupported scheme socks"],
        "the environment names a SOCKS proxy, which is not supported; name an HTTP proxy in HTTPS_PROXY and HTTP_PROXY, or the API's host in NO_PROXY",
    ),
    (
        &[
            "alert: certificaterequired",
            "alert: badcertificate",
            "alert: unknownca",
            "no required ssl certificate",
            "the ssl certificate error",
        ],
        "the server wants a client certificate that it trusts; give --client-cert and --client-key",
    ),
    (
        &[NO_ARRAY],
        "point --bulk-reply at the reply's array of answers; the API may have acted on the jobs that are dead",
    ),
];

pub fn remedy(said: &str) -> Option<&'static str> {
    let said = said.to_ascii_lowercase();
    let fits = |(signs, _): &(&[&str], &str)| signs.iter().any(|sign| said.contains(sign));
    REMEDIES.into_iter().find(fits).map(|(_, remedy)| remedy)
}

/// Whether every job will fail so, if the first did. One tenant's host says nothing of the others'.
pub fn dooms_the_batch(said: &str, has_tenant: bool) -> bool {
    said.contains(NO_ARRAY) || (!has_tenant && remedy(said).is_some())
}
