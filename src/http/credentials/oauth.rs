//! OAuth2 tokens, by client credentials (RFC 6749 §4.4) or by a refresh token (§6).

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::sync::Once;
use std::time::Duration;

use anyhow::anyhow;
use parking_lot::Mutex;
use reqwest::Client;
use rustls::ClientConfig;
use serde_json::Value;
use url::Url;
use url::form_urlencoded::byte_serialize;

use super::cache::Fetched;
use super::{Refusal, Template};
use crate::files::replace::Draft;
use crate::http::cause::cause_of;
use crate::http::dial::Route;
use crate::http::side::side_client;
use crate::http::target::url_for;
use crate::model::cause::Cause;

use crate::model::fault::Fault;
use crate::model::secrets::Secrets;
use crate::model::tenant::Tenant;
use crate::model::text::{excerpt, with_reply};
use crate::model::time::{Time, from_seconds, secs};

const TIMEOUT: Duration = secs(15);
const LONGEST_REPLY: usize = 1 << 16;

#[derive(Clone)]
pub struct Settings {
    /// It may hold `{tenant}`.
    pub token_url: String,
    pub grant: Grant<Template>,
    pub scope: Option<String>,
    pub placement: Placement,
    pub tls: ClientConfig,
}

impl Settings {
    /// Whether each tenant has a token of its own.
    pub fn names_tenant(&self) -> bool {
        self.token_url.contains("{tenant}") || self.grant.parts().any(Template::names_tenant)
    }
}

/// What a token is asked for with.
#[derive(Clone)]
pub struct Grant<T> {
    pub client_id: T,
    /// A public client has none.
    pub client_secret: Option<T>,
    pub refresh_token: Option<T>,
    pub parameters: Vec<(String, T)>,
}

impl<T> Grant<T> {
    pub fn parts(&self) -> impl Iterator<Item = &T> {
        [&self.client_id]
            .into_iter()
            .chain(&self.client_secret)
            .chain(&self.refresh_token)
            .chain(self.parameters.iter().map(|(_, value)| value))
    }
}

/// Where the token server expects the client's id and secret.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Placement {
    Basic,
    Body,
}

pub struct OAuth {
    pub settings: Settings,
    client: Client,
    /// The newest refresh token, by the one that the user gave.
    replaced: Mutex<BTreeMap<String, String>>,
    warning: Once,
}

impl OAuth {
    pub fn new(settings: Settings) -> anyhow::Result<OAuth> {
        let sample = url_for(&settings.token_url, None)
            .map_err(|cause| anyhow!("--oauth-token-url: {cause}"))?;
        // Tokens are asked for seldom, and each tenant may have a server of its own.
        let builder = side_client(Route::to(&sample), &settings.tls)
            .timeout(TIMEOUT)
            .pool_max_idle_per_host(0);
        Ok(OAuth {
            client: builder.build()?,
            settings,
            replaced: Mutex::default(),
            warning: Once::new(),
        })
    }

    pub async fn ask(
        &self,
        tenant: Option<&Tenant>,
        grant: &Grant<String>,
        mut secrets: Secrets,
        asked_at: Time,
    ) -> Result<Fetched, Refusal> {
        let newest = |given: &String| self.replaced.lock().get(given).unwrap_or(given).clone();
        let refresh_token = grant.refresh_token.as_ref().map(newest);
        refresh_token.iter().for_each(|token| secrets.add(token));
        let shown = |why: &str| {
            let why = excerpt(&secrets.scrub(why.into()), 200);
            format!("cannot get an OAuth token: {why}")
        };
        let refusal = |fault: Fault, cause: Cause| Refusal {
            fault,
            cause: cause.reworded(shown),
        };
        let lost =
            |error: reqwest::Error| refusal(Fault::Unavailable, cause_of(&error.without_url()));
        let url = url_for(&self.settings.token_url, tenant)
            .map_err(|why| refusal(Fault::Unauthorized, why.into()))?;
        let mut response = self
            .request(url, grant, refresh_token.as_deref())
            .send()
            .await
            .map_err(lost)?;
        let mut body = Vec::new();
        while body.len() < LONGEST_REPLY
            && let Some(chunk) = response.chunk().await.map_err(lost)?
        {
            body.extend_from_slice(&chunk);
        }
        let status = response.status().as_u16();
        let body = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let Some(value) = body["access_token"].as_str() else {
            let fault = if matches!(status, 408 | 429 | 500..) {
                Fault::Unavailable
            } else {
                Fault::Unauthorized
            };
            let error = body["error"].as_str().unwrap_or("no access_token");
            let description = body["error_description"].as_str().unwrap_or_default();
            let description = secrets.scrub(description.into());
            return Err(refusal(
                fault,
                with_reply(&format!("HTTP {status}, {error}"), &description).into(),
            ));
        };
        // Some servers write the number as a string.
        let life = body["expires_in"]
            .to_string()
            .trim_matches('"')
            .parse()
            .ok()
            .and_then(from_seconds);
        let (renews_after, life) = match life {
            // It must still be used at all, and not be asked for with every request.
            Some(Duration::ZERO) => (secs(1), secs(60)),
            Some(life) => (life / 4 * 3, life),
            None => (Duration::MAX, Duration::MAX),
        };

        if let (Some(given), Some(new)) = (&grant.refresh_token, body["refresh_token"].as_str())
            && Some(new) != refresh_token.as_deref()
        {
            self.replace(tenant, given, new);
        }
        Ok(Fetched {
            value: value.into(),
            renew_at: asked_at + renews_after,
            expires: asked_at + life,
        })
    }

    fn request(
        &self,
        url: Url,
        grant: &Grant<String>,
        refresh_token: Option<&str>,
    ) -> reqwest::RequestBuilder {
        let Settings {
            scope, placement, ..
        } = &self.settings;
        let mut form: Vec<(&str, &str)> = match refresh_token {
            Some(token) => vec![("grant_type", "refresh_token"), ("refresh_token", token)],
            None => vec![("grant_type", "client_credentials")],
        };
        form.extend(scope.as_deref().map(|scope| ("scope", scope)));
        for (name, value) in &grant.parameters {
            form.retain(|(ours, _)| !(name == "grant_type" && ours == name));
            form.push((name, value));
        }
        let mut request = self.client.post(url).header("accept", "application/json");
        if let (Placement::Basic, Some(secret)) = (placement, &grant.client_secret) {
            let encoded = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
            request = request.basic_auth(encoded(&grant.client_id), Some(encoded(secret)));
        } else {
            form.push(("client_id", &grant.client_id));
            form.extend(
                grant
                    .client_secret
                    .as_deref()
                    .map(|secret| ("client_secret", secret)),
            );
        }
        request.form(&form)
    }

    /// The server has spent the token that we sent, so this does not yield before the new one is safe.
    fn replace(&self, tenant: Option<&Tenant>, given: &str, new: &str) {
        self.replaced.lock().insert(given.into(), new.into());
        let Some(path) = self
            .settings
            .grant
            .refresh_token
            .as_ref()
            .and_then(|token| token.file(tenant))
        else {
            return self.warning.call_once(|| {
                tracing::warn!("the token server replaced the refresh token, and the new one is kept only in memory; to keep it for the next run, give the token as ${{file:PATH}}");
            });
        };
        let write = || {
            let mut draft = Draft::begin(Path::new(&path))?;
            writeln!(draft.file, "{new}")?;
            draft.finish()
        };
        if let Err(error) = write() {
            tracing::warn!(
                "cannot write the new refresh token to `{}`, so it is lost when this process ends: {error}",
                excerpt(&path, 200)
            );
        }
    }
}
