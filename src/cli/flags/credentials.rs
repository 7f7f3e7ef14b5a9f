//! What each request carries to prove who sends it, and whom it trusts.

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::certificates::CertificateFlags;
use crate::cli::layers::Typed;
use crate::files::input::placeholders;
use crate::files::state::SALTED;
use crate::http::credentials::{self, oauth};
use crate::http::template::{Place, Reference, Template};
use crate::http::tls::Tls;
use crate::model::allow::{Allowed, Doubt};
use crate::model::job::{MOST_HEADERS, header};
use crate::model::secrets::Secrets;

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
    /// Get tokens with this refresh token; with {tenant} in it, each tenant has its own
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
}

impl CredentialFlags {
    pub fn secrets(&self) -> Secrets {
        Secrets::except(&self.not_secret)
    }

    /// The headers' names, and the query with all that is no secret filled in.
    pub fn stated(&self) -> Result<Typed> {
        let credentials::Settings {
            headers,
            query,
            secrets,
            ..
        } = self.settings(&Tls::default())?;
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

    pub async fn tls(&self) -> Result<Tls> {
        self.certificates.read().await
    }

    pub fn settings(&self, tls: &Tls) -> Result<credentials::Settings> {
        let mut settings = credentials::Settings {
            oauth: self.oauth(tls)?,
            secrets: self.secrets(),
            ..Default::default()
        };
        ensure!(
            self.header.len() <= MOST_HEADERS,
            "--header is given more than {MOST_HEADERS} times"
        );
        for line in &self.header {
            let (name, value) = line
                .split_once(':')
                .context("--header has no colon\nhint: write --header 'Name: value'")?;
            let name = header(name, "")
                .map_err(|cause| anyhow!("--header: {cause}"))?
                .name;
            ensure!(
                name != "authorization" || settings.oauth.is_none(),
                "--header Authorization would replace the OAuth token\nhint: give one or the other"
            );
            settings.headers.push((name, template("--header", value)?));
        }
        settings.query = parameters("--query", &self.query)?;
        Ok(settings)
    }

    fn oauth(&self, tls: &Tls) -> Result<Option<oauth::Settings>> {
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

        Ok(Some(oauth::Settings {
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
