//! Reads secrets from where they are kept.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;

use super::cache::{Cache, Fetched};
use super::{Refusal, Template};
use crate::aws;
use crate::engine::clock::Clock;
use crate::engine::handler::Readiness;
use crate::engine::retry::patiently;
use crate::http::template::{Place, Reference};
use crate::model::error::Transient;
use crate::model::json;
use crate::model::text::{excerpt, span};
use crate::model::time::secs;

const READ_AGAIN_AFTER: Duration = secs(300);
/// While its place cannot be reached, a secret is used for this long.
const USED_FOR: Duration = secs(3600);
/// As in Secrets Manager.
const LARGEST: u64 = 64 << 10;
const COMMAND_TIMEOUT: Duration = secs(30);

pub struct Vault {
    cache: Cache<Place>,
    clock: Clock,
}

impl Vault {
    pub fn new(clock: Clock) -> Vault {
        Vault {
            cache: Cache::new(clock.clone()),
            clock,
        }
    }

    pub fn readiness(&self, place: &Place) -> Readiness {
        match place {
            Place::Variable(_) => Readiness::Ready,
            _ => self.cache.readiness(place),
        }
    }

    /// All that is kept at `place`. `None` until it has been read.
    pub fn get(&self, place: &Place) -> Option<Result<Arc<str>, Refusal>> {
        let Place::Variable(name) = place else {
            return self.cache.get(place);
        };
        let value = env::var(name).ok().filter(|value| !value.is_empty());
        Some(
            value
                .map(Arc::from)
                .ok_or_else(|| Refusal::denied(format!("${{{}}} is not set", excerpt(name, 200)))),
        )
    }

    pub async fn renew(&self, place: &Place, refused: Option<&str>) {
        if !matches!(place, Place::Variable(_)) {
            self.cache
                .renew(place, refused, || self.fetch(read(place)))
                .await;
        }
    }

    async fn fetch(&self, read: impl Future<Output = Result<String>>) -> Result<Fetched, Refusal> {
        let now = self.clock.now();
        let value = read.await.map_err(Refusal::of_error)?;
        Ok(Fetched {
            value: value.into(),
            renew_at: now + READ_AGAIN_AFTER,
            expires: now + USED_FOR,
        })
    }
}

async fn read(place: &Place) -> Result<String> {
    match place {
        Place::Variable(name) => env::var(name)
            .ok()
            .with_context(|| format!("${{{}}} is not set", excerpt(name, 200))),
        Place::File(path) => read_file(path).await,
        Place::Aws(secret) => read_secret(secret).await,
        Place::Command(command) => read_output(command).await,
    }
}

/// For a setting that is the same for all tenants, and is never read again.
pub async fn read_once(template: &Template) -> Result<String> {
    let mut wholes = BTreeMap::new();
    for Reference { place, .. } in template.references(None) {
        let whole = patiently(|| read(&place)).await?;
        wholes.insert(place, whole);
    }
    template
        .fill(None, |reference| part(reference, &wholes[&reference.place]))
        .map_err(|refusal| anyhow!(refusal.cause))
}

/// An ARN names its secret's Region.
async fn read_secret(secret: &str) -> Result<String> {
    aws::clients(aws::region_of_arn(secret))
        .await?
        .secret(secret, None)
        .await
        .map(|secret| secret.text)
}

pub async fn read_file(path: &str) -> Result<String> {
    let place = format!("in `{}`", excerpt(path, 200));
    let read = async { start_of(tokio::fs::File::open(path).await?).await };
    secret_in(
        &read
            .await
            .with_context(|| format!("cannot read the secret {place}"))?,
        &place,
    )
}

/// Neither its arguments nor its standard error is shown, since either may hold a secret.
async fn read_output(command: &str) -> Result<String> {
    let words = shlex::split(command).unwrap_or_default();
    let (program, arguments) = words.split_first().context("the command is empty")?;
    let name = excerpt(program, 200);
    let run = async {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut child = command.kill_on_drop(true).spawn()?;
        let text = start_of(child.stdout.take().expect("it is piped")).await?;
        io::Result::Ok((text, child.wait().await?))
    };
    let too_slow = |_| {
        Transient(format!(
            "`{name}` printed no secret within {}",
            span(COMMAND_TIMEOUT)
        ))
    };
    let ended = tokio::time::timeout(COMMAND_TIMEOUT, run)
        .await
        .map_err(too_slow)?;
    let (text, status) = ended.with_context(|| format!("cannot run `{name}` for a secret"))?;
    ensure!(
        status.success(),
        "`{name}` gave no secret ({status}); run it by hand to see why"
    );
    secret_in(&text, &format!("from `{name}`"))
}

async fn start_of(source: impl AsyncRead + Unpin) -> io::Result<String> {
    let mut text = String::new();
    source.take(LARGEST + 1).read_to_string(&mut text).await?;
    Ok(text)
}

fn secret_in(text: &str, place: &str) -> Result<String> {
    ensure!(
        text.len() as u64 <= LARGEST,
        "the secret {place} is over 64 KiB"
    );
    let secret = text
        .trim_start_matches('\u{feff}')
        .trim_end_matches(['\r', '\n']);
    ensure!(!secret.is_empty(), "the secret {place} is empty");
    Ok(secret.into())
}

/// The part of `whole` that `reference` is for.
pub fn part(reference: &Reference, whole: &str) -> Result<String, Refusal> {
    let Some(field) = &reference.field else {
        return Ok(whole.into());
    };
    let members = json::members(whole).unwrap_or_default();
    let value = members
        .into_iter()
        .find(|(name, _)| name == field)
        .and_then(|(_, value)| json::scalar(value));
    value.ok_or_else(|| {
        let secret = excerpt(reference.place.name(), 200);
        Refusal::denied(format!(
            "the secret `{secret}` has no field `{}`",
            excerpt(field, 200)
        ))
    })
}
