//! Failures of the set-up, which no retry can mend, and what does.

/// What a failure may say, in lower case, and the fix.
const REMEDIES: [(&[&str], &str); 6] = [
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
        &["no array at --bulk-reply"],
        "point --bulk-reply at the reply's array of answers; the API may have acted on the jobs that are dead",
    ),
];

pub fn remedy(said: &str) -> Option<&'static str> {
    let said = said.to_ascii_lowercase();
    let fits = |(signs, _): &(&[&str], &str)| signs.iter().any(|sign| said.contains(sign));
    REMEDIES.into_iter().find(fits).map(|(_, remedy)| remedy)
}
