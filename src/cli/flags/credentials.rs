//! What each request carries to prove who sends it, and whom it trusts.

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::HeaderName;
use http::header::AUTHORIZATION;

use super::certificates::CertificateFlags;
use crate::cli::layers::Typed;
use crate::files::input::placeholders;
use crate::files::state::SALTED;
use crate::http::credentials::{self, Turns, oauth};
use crate::http::target::url_for;
use crate::http::template::{Place, Reference, Template};
use crate::http::tls::Tls;
use crate::model::allow::{Allowed, Doubt};
use crate::model::job::{MOST_HEADERS, header};
use crate::model::secrets::Secrets;

const FIXED_TOKEN: &str = "a token server may replace the refresh token each time it is used, and the new one would be lost; \
    give --oauth-refresh-token as ${file:PATH} or ${aws:SECRET#field}";

// Secrets are plain strings here, because clap quotes a value that it cannot parse.
#[derive(clap::Args)]
#[command(next_help_heading = "Credentials")]
pub struct CredentialFlags {
    /// Added to each request; it may hold ${NAME}, ${file:PATH}, ${exec:COMMAND}, ${aws:SECRET#field} and {tenant}; repeatable
    #[arg(short = 'H', long, value_name = "'NAME: VALUE'")]
    header: Vec<String>,
    /// Added to each request's URL as it is sent, and stored nowhere; its value is filled as a --header's is; repeatable
    #[arg(long, value_name = "NAME=VALUE")]
    query: Vec<String>,
    /// Basic authentication; its value is filled as a --header's is
    #[arg(
        short = 'u',
        long,
        value_name = "NAME:SECRET",
        conflicts_with = "oauth_token_url"
    )]
    user: Option<String>,
    /// A header or variable whose value need not be hidden in results; repeatable
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    not_secret: Vec<String>,
    #[command(flatten)]
    certificates: CertificateFlags,
    /// Get a bearer token here; it takes OAuth2 client credentials or a refresh token
    #[arg(long, value_name = "URL")]
    oauth_token_url: Option<String>,
    /// The OAuth client's id
    #[arg(long, value_name = "ID")]
    oauth_client_id: Option<String>,
    /// The OAuth client's secret; best given as DRAINER_OAUTH_CLIENT_SECRET, or as ${NAME}
    #[arg(long, value_name = "SECRET")]
    oauth_client_secret: Option<String>,
    /// Get tokens with the refresh token at ${file:PATH} or ${aws:SECRET#field}, where its successor is written; with {tenant} in it, each tenant has its own
    #[arg(long, value_name = "TOKEN")]
    oauth_refresh_token: Option<String>,
    /// The scopes to ask for, separated by spaces
    #[arg(long, value_name = "SCOPES")]
    oauth_scope: Option<String>,
    /// Added to the token request, as in audience=https://api.example.com; repeatable
    #[arg(long, value_name = "NAME=VALUE")]
    oauth_param: Vec<String>,
    /// Where the token server expects the id and secret
    #[arg(
        long,
        default_value = "basic",
        value_name = "PLACE",
        ignore_case = true
    )]
    oauth_auth: oauth::Placement,
    /// Where the API expects the token
    #[arg(
        long,
        default_value = "Authorization: Bearer {token}",
        value_name = "'NAME: {token}'"
    )]
    oauth_header: String,
    #[arg(skip)]
    pub turns: Turns,
}

impl CredentialFlags {
    pub fn secrets(&self) -> Secrets {
        Secrets::except(&self.not_secret)
    }

    /// The headers' names, and the query with all that is no secret filled in.
    pub fn stated(&self) -> Result<Typed> {
        let (headers, query, secrets) = (
            self.headers()?,
            parameters("--query", &self.query)?,
            self.secrets(),
        );
        let variable = |reference: Reference| match reference.place {
            Place::Variable(name) => std::env::var(&name)
                .ok()
                .filter(|value| !secrets.is_variable(&name, value)),
            Place::File(_) | Place::Aws(_) | Place::Command(_) => None,
        };
        let parameter = |(name, value): &(String, Template)| match secrets.is_named(name) {
            true => name.clone(),
            false => format!(
                "{name}={}{}",
                value.fixed_text(),
                value
                    .references(None)
                    .filter_map(variable)
                    .collect::<String>()
            ),
        };
        let names = headers.iter().map(|(name, _)| name.to_string()).collect();
        Ok([
            ("header".into(), names),
            ("query".into(), query.iter().map(parameter).collect()),
        ]
        .into())
    }

    /// All that says who sends the jobs, with the values of its variables. A secret kept elsewhere may rotate freely.
    pub fn senders(&self, urls: [&Option<String>; 2]) -> Result<Typed> {
        let variables = |text: &String| {
            let value = |reference: Reference| match reference.place {
                Place::Variable(name) => std::env::var(name).ok(),
                Place::File(_) | Place::Aws(_) | Place::Command(_) => None,
            };
            anyhow::Ok(
                template("a flag", text)?
                    .references(None)
                    .filter_map(value)
                    .collect::<Vec<_>>(),
            )
        };
        let client = [
            &self.oauth_client_id,
            &self.oauth_client_secret,
            &self.oauth_refresh_token,
        ];
        let flags = [
            ("header", Vec::from_iter(&self.header)),
            ("query", Vec::from_iter(&self.query)),
            ("user", Vec::from_iter(&self.user)),
            (
                "oauth-client-id",
                client
                    .into_iter()
                    .flatten()
                    .chain(&self.oauth_param)
                    .collect(),
            ),
        ];
        let mut senders = Typed::new();
        for (flag, texts) in flags {
            for text in texts {
                let values = senders.entry(format!("{flag}{SALTED}")).or_default();
                let (name, value) = text.split_once(':').unwrap_or(("", text));
                values.push(format!(
                    "{}:{} {}",
                    name.to_lowercase(),
                    value.trim(),
                    variables(text)?.join(" ")
                ));
            }
        }
        // Another URL makes other jobs, so only its variables count.
        for url in urls.into_iter().flatten() {
            let values = variables(url)?;
            senders.extend((!values.is_empty()).then(|| (format!("base-url{SALTED}"), values)));
        }
        Ok(senders)
    }

    pub fn check_placeholders(&self, allowed: &Allowed) -> Result<()> {
        let flags = [
            ("--header", &self.header),
            ("--query", &self.query),
            ("--oauth-param", &self.oauth_param),
        ];
        flags.into_iter().try_for_each(|(flag, values)| {
            values
                .iter()
                .try_for_each(|value| check_filled(flag, value, allowed))
        })
    }

    pub fn has_content_type(&self) -> bool {
        self.headers()
            .is_ok_and(|headers| headers.iter().any(|(name, _)| name == "content-type"))
    }

    pub fn rotates_in_aws(&self, allowed: &Allowed) -> bool {
        let is_in_aws = |token: &String| token.starts_with("${aws:");
        self.oauth_refresh_token.as_ref().is_some_and(is_in_aws)
            && !allowed.0.contains(&Doubt::FixedToken)
    }

    pub fn has_certificate(&self) -> bool {
        self.certificates.client_cert.is_some()
    }

    pub async fn tls(&self) -> Result<Tls> {
        self.certificates.read().await
    }

    pub fn settings(&self, tls: &Tls, allowed: &Allowed) -> Result<credentials::Settings> {
        let settings = credentials::Settings {
            target: None,
            headers: self.headers()?,
            query: parameters("--query", &self.query)?,
            user: self
                .user
                .as_deref()
                .map(|user| template("--user", user))
                .transpose()?,
            oauth: self.oauth(tls, allowed)?,
            allowed: allowed.clone(),
            secrets: self.secrets(),
        };
        ensure!(
            self.user
                .as_ref()
                .is_none_or(|user| user.contains([':', '$'])),
            "--user has no colon\nhint: write --user 'NAME:${{SECRET}}', or 'KEY:' if there is no password"
        );
        let taken = settings
            .oauth
            .as_ref()
            .map(|oauth| &oauth.header.0)
            .or(self.user.as_ref().map(|_| &AUTHORIZATION));
        if let Some((name, _)) = settings
            .headers
            .iter()
            .find(|(name, _)| Some(name) == taken)
        {
            bail!(
                "--header {name} would replace the OAuth token or --user\nhint: give one or the other"
            );
        }
        if let Some(Ok(url)) = self
            .oauth_token_url
            .as_deref()
            .map(|url| url_for(url, None))
        {
            settings
                .check_encrypted(&url)
                .map_err(|cause| anyhow!("--oauth-token-url: {cause}"))?;
        }
        Ok(settings)
    }

    fn headers(&self) -> Result<Vec<(HeaderName, Template)>> {
        ensure!(
            self.header.len() <= MOST_HEADERS,
            "--header is given more than {MOST_HEADERS} times"
        );
        let read = |line: &String| {
            let (name, value) = header_line("--header", line)?;
            Ok((name, template("--header", value)?))
        };
        self.header.iter().map(read).collect()
    }

    fn oauth(&self, tls: &Tls, allowed: &Allowed) -> Result<Option<oauth::Settings>> {
        let Some(url) = &self.oauth_token_url else {
            return Ok(None);
        };
        let given = |flag: &str, value: &Option<String>| {
            value
                .as_deref()
                .map(|value| template(flag, value))
                .transpose()
        };
        let client_secret = given("--oauth-client-secret", &self.oauth_client_secret)?;
        let refresh_token = given("--oauth-refresh-token", &self.oauth_refresh_token)?;
        let has_proof = client_secret.is_some() || refresh_token.is_some();
        let Some(client_id) =
            given("--oauth-client-id", &self.oauth_client_id)?.filter(|_| has_proof)
        else {
            bail!(
                "--oauth-token-url needs a client\nhint: give --oauth-client-id and DRAINER_OAUTH_CLIENT_SECRET"
            );
        };

        let can_take_successor = |token: &Template| {
            token
                .sole(None)
                .is_some_and(|it| matches!(it.place, Place::File(_) | Place::Aws(_)))
        };
        let is_fixed = allowed.check(Doubt::FixedToken, || FIXED_TOKEN.into());
        if refresh_token
            .as_ref()
            .is_some_and(|token| !can_take_successor(token))
        {
            is_fixed.clone().map_err(anyhow::Error::msg)?;
        }
        let (name, value) = header_line("--oauth-header", &self.oauth_header)?;
        ensure!(
            value.contains(oauth::TOKEN),
            "--oauth-header has no {{token}}\nhint: write it as in 'X-Access-Token: {{token}}'"
        );
        Ok(Some(oauth::Settings {
            header: (name, value.into()),
            turns: is_fixed.is_err().then(|| self.turns.clone()),
            token_url: url.clone(),
            grant: oauth::Grant {
                client_id,
                client_secret,
                refresh_token,
                parameters: parameters("--oauth-param", &self.oauth_param)?,
            },
            scope: self.oauth_scope.clone(),
            placement: self.oauth_auth,
            tls: tls.identified.clone(),
        }))
    }
}

fn header_line<'a>(flag: &str, line: &'a str) -> Result<(HeaderName, &'a str)> {
    let (name, value) = line
        .split_once(':')
        .with_context(|| format!("{flag} has no colon\nhint: write {flag} 'Name: value'"))?;
    Ok((
        header(name, "")
            .map_err(|cause| anyhow!("{flag}: {cause}"))?
            .name,
        value,
    ))
}

fn parameters(flag: &str, lines: &[String]) -> Result<Vec<(String, Template)>> {
    let parameter = |line: &String| {
        let pair = line.split_once('=').filter(|(name, _)| !name.is_empty());
        let (name, value) = pair.with_context(|| {
            format!("{flag} needs a name and a value\nhint: write {flag} 'key=${{NAME}}'")
        })?;
        Ok((name.into(), template(flag, value)?))
    };
    lines.iter().map(parameter).collect()
}

fn template(flag: &str, value: &str) -> Result<Template> {
    value.parse().map_err(|cause| anyhow!("{flag}: {cause}"))
}

/// Refuses a placeholder in a flag's `value` that nothing would fill.
pub fn check_filled(flag: &str, value: &str, allowed: &Allowed) -> Result<()> {
    let text = template(flag, value)?.fixed_text();
    let Some(found) = placeholders(&text).next() else {
        return Ok(());
    };
    let fix = if found.starts_with('$') {
        "use double quotes, so that your shell fills it in"
    } else {
        "to fill it from a column, use --url-template or --header-template"
    };
    allowed
        .check(Doubt::Placeholders, || {
            format!("`{found}` in {flag} would be sent as it stands; {fix}")
        })
        .map_err(anyhow::Error::msg)
}
