//! Replies that are pages or files.

use anyhow::Result;
use http::Method;
use http::header::LINK;
use url::Url;

use super::Http;
use crate::engine::connection::Connection;
use crate::engine::handler::{Attempt, Held, Hop, Output, Verdict};
use crate::http::credentials::Keys;
use crate::http::exchange::{Exchange, Stream, label};
use crate::http::pages::{Asked, Paging, link};
use crate::http::save::{Kind, Saver, Values};
use crate::http::wire::Expected;
use crate::model::fault::{Fault, Reach};
use crate::model::job::Job;
use crate::model::message::Stamp;
use crate::model::secrets::Secrets;
use crate::model::tenant::{Owner, Tenant};
use crate::policy::replies::flaw::is_json;
use crate::policy::replies::meaning::Meaning;

const JSON_FOR_A_FILE: &str =
    "the reply is JSON, where --save names another kind of file; to keep it, end --save in .json";
const NAME_IS_TAKEN: &str = "its file's name is taken; put {batch} in --save";
const RENAMED: &str =
    "another file had its name, and is left as it was; the result's `file` has the new name";
const UNFOLLOWED: &str = "a reply links to a next page, which is not fetched; to fetch every page, give --next-page link";

impl Http {
    pub(super) fn expected(&self, job: &Held) -> Expected {
        let Held {
            id, stamp, tenant, ..
        } = job;
        let kind = |saver: &Saver| saver.template.kind(values(id, stamp, tenant.as_ref()));
        let kind = self.saver.as_ref().map(kind);
        let is_inspected = self.paging.as_ref().is_some_and(Paging::reads_body);
        Expected {
            is_inspected,
            is_archive: kind == Some(Kind::Zipped) && !is_inspected,
            accepts_html: kind == Some(Kind::WebPage),
            is_final: job.is_final(),
            ..Expected::default()
        }
    }

    /// For a reply that would end its job, unless another page follows.
    pub(super) fn after_page(
        &self,
        exchange: &mut Exchange,
        job: Option<&Job>,
        url: &Url,
        attempt: &Attempt,
        keys: &Keys,
    ) -> Result<Verdict, String> {
        let stamp = &attempt.job().stamp;
        let (Some(paging), Some(job)) = (&self.paging, job) else {
            if !self.unfollowed_link.is_completed() && link::next(&exchange.headers).is_some() {
                self.unfollowed_link
                    .call_once(|| tracing::warn!("{UNFOLLOWED}"));
            }
            return Ok(Verdict::Done);
        };
        let asked = Asked {
            job,
            first_url: &super::url_of(job, keys.base())?,
            url,
            page: stamp.page(),
            has_lost_reply: stamp.history.has_lost_reply || attempt.hop.stale_at.is_some(),
            keys,
        };
        let verdict = paging.after(exchange, &asked, keys.base(), self.wire.clock.now());
        if !matches!(verdict, Verdict::Failed(_)) {
            exchange.output.page = Some(stamp.page().map_or(1, |page| page.number));
        }
        Ok(verdict)
    }

    /// Where a redirect leads, if that is a `--download-host`.
    pub(super) fn signed_url(
        &self,
        exchange: &Exchange,
        method: &Method,
        from: &Url,
        keys: &Keys,
    ) -> Option<Url> {
        let leads_to_a_get =
            exchange.meaning == Meaning::Redirect && (method.is_safe() || exchange.status == 303);
        let downloader = self.downloader.as_ref().filter(|_| leads_to_a_get)?;
        let location = exchange
            .header("location")
            .filter(|location| keys.base().follow(from, location).is_none())?;
        let mut url = from
            .join(location)
            .ok()
            .filter(|url| downloader.admits(url))?;
        keys.query.remove_from(&mut url);
        Some(url)
    }

    /// That host's failures say nothing of the API, so they are the job's.
    pub(super) async fn download(
        &self,
        redirect: Exchange<'_>,
        url: Url,
        owner: &Owner,
        expected: Expected,
        secrets: &Secrets,
    ) -> Result<Exchange<'_>, Verdict> {
        let Exchange {
            headers, advice, ..
        } = redirect;
        let downloader = self.downloader.as_ref().expect("it admitted the URL");
        let mut response = downloader
            .get(url)
            .await
            .map_err(|cause| Verdict::failed(Fault::Retry, cause))?;
        response.headers_mut().extend(
            headers
                .get_all(LINK)
                .iter()
                .map(|link| (LINK, link.clone())),
        );
        let mut exchange = self
            .wire
            .read(response, Connection::default(), owner, expected, secrets)
            .await?;
        exchange.advice = advice;
        Ok(exchange)
    }

    pub(super) async fn save(
        &self,
        exchange: &mut Exchange<'_>,
        attempt: &Attempt,
    ) -> Result<(), Verdict> {
        let Held {
            id, stamp, tenant, ..
        } = attempt.job();
        let (Some(saver), Some(Stream { body, connection })) =
            (&self.saver, exchange.stream.take())
        else {
            return Ok(());
        };
        let values = values(id, stamp, tenant.as_ref());
        let is_json = label(&exchange.headers).as_ref().is_some_and(is_json)
            && exchange.text.trim_start().starts_with('{');
        if is_json && saver.template.kind(values) == Kind::Binary {
            return Err(Verdict::failed(Fault::Retry, JSON_FOR_A_FILE));
        }
        let saved = saver
            .save(
                values,
                attempt.hop.is_name_taken,
                exchange.header("content-type"),
                body,
            )
            .await?;
        connection.finish().await;
        let saved = saved.ok_or_else(|| match exchange.reach {
            Reach::Taken => Verdict::failed(Fault::Rejected, NAME_IS_TAKEN),
            _ => Verdict::Again(Hop {
                is_name_taken: true,
                ..attempt.hop.clone()
            }),
        })?;
        let Output { status, page, .. } = exchange.output;
        exchange.output = Output {
            status,
            page,
            warning: saved.is_renamed.then_some(RENAMED),
            saved: Some(saved.into()),
            ..Output::default()
        };
        Ok(())
    }
}

pub(super) fn values<'a>(id: &'a str, stamp: &'a Stamp, tenant: Option<&'a Tenant>) -> Values<'a> {
    Values {
        id,
        batch: stamp.batch.as_deref(),
        tenant: tenant.map(Tenant::as_str),
        page: stamp.page().map_or(1, |page| page.number),
    }
}
