//! Replies that are one page of many: whether another follows, and how to ask for it.

pub mod cursor;
pub mod link;
mod next;
mod reply;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};

use http::header::LINK;
use serde_json::value::RawValue;
use url::Url;

pub use self::next::NextPage;
use self::next::Source;
use super::base::Base;
use super::credentials::Keys;
use super::exchange::Exchange;
use crate::engine::handler::Verdict;
use crate::model::cause::Cause;
use crate::model::fault::Fault;
use crate::model::job::{Job, fingerprint};
use crate::model::json;
use crate::model::message::{Cursor, Page, Step};
use crate::model::pointer::{Found, Pointer};
use crate::model::text::printable;
use crate::model::time::Time;

/// This many of the latest pages are remembered. So are pages 1, 2, 4, 8 and so on,
/// which catches a longer circle before it has gone round twice more.
const REMEMBERED: u32 = 32;
const LONGEST_POSITION: usize = 32 << 10;
const MOST_EMPTY: u32 = 100;
const SKIPPED: &str = "a reply was lost under a cursor that never changes, so a page may be \
    missing; --redo dead or a redrive starts over";
const A_COMPLAINT: &str = "the reply has no items and no cursor, and a field that no earlier page \
    had; if that is the end, give --more-if or --last-if";
const A_WEB_PAGE: &str = "the reply is a web page with no Link header, perhaps to sign in at";

#[derive(Clone)]
pub struct Settings {
    pub next: NextPage,
    pub items: Option<Pointer>,
    pub more_if: Option<Pointer>,
    pub last_if: Option<Pointer>,
    pub max_pages: u32,
}

pub struct Paging {
    settings: Settings,
    has_replied: AtomicBool,
    has_found: AtomicBool,
}

/// The request that a reply is for.
pub struct Asked<'a> {
    pub job: &'a Job,
    /// The job's own, and the one that answered. Neither has the `--query`.
    pub first_url: &'a Url,
    pub url: &'a Url,
    pub page: Option<&'a Page>,
    /// Whether the API may have answered an earlier request for this page.
    pub has_lost_reply: bool,
    pub keys: &'a Keys,
}

impl Asked<'_> {
    fn number(&self) -> u32 {
        self.page.map_or(1, |page| page.number)
    }

    /// Whether `lead` asks for just what this request did.
    fn is_repeated_by(&self, lead: &Lead, base: &Base) -> bool {
        match lead {
            Lead::Url(url) => base.follow(self.url, url).is_some_and(|mut url| {
                self.keys.remove_from(&mut url);
                url == *self.url
            }),
            Lead::Cursor(Cursor { name, json }) => self
                .cursor(name)
                .is_some_and(|own| own.trim_matches('"') == json.trim_matches('"')),
        }
    }

    /// Whether the reply has a name at its top that no earlier page had.
    fn finds_new_field(&self, text: &str) -> bool {
        let earlier = self.page.and_then(|page| page.fields.as_ref());
        earlier.is_some_and(|earlier| reply::fields(text, earlier).as_ref() != Some(earlier))
    }

    /// The cursor that this request had, as JSON.
    fn cursor(&self, name: &str) -> Option<String> {
        let mut url = self.first_url.clone();
        self.keys.query.add_to(&mut url);
        let stored = self
            .page
            .and_then(|page| Some(page.cursor.as_ref()?.json.clone()));
        stored.or_else(|| cursor::own_value(name, self.job, &url))
    }
}

/// What `--items` points at in a page.
struct Items {
    is_there: bool,
    count: u64,
    hash: String,
}

/// What a page says of the rest.
struct Reading {
    lead: Option<Lead>,
    /// From `--more-if` and `--last-if`.
    more: Option<bool>,
    items: Option<Items>,
}

/// What asks for the next page.
enum Lead {
    Url(String),
    Cursor(Cursor),
}

impl Paging {
    pub fn new(settings: Settings) -> Paging {
        Paging {
            settings,
            has_replied: false.into(),
            has_found: false.into(),
        }
    }

    pub fn reads_body(&self) -> bool {
        let Settings {
            next,
            items,
            more_if,
            last_if,
            ..
        } = &self.settings;
        let is_in_head = matches!(
            next,
            NextPage::Link
                | NextPage::Cursor {
                    source: Source::Header(_),
                    ..
                }
        );
        !is_in_head || items.is_some() || more_if.is_some() || last_if.is_some()
    }

    /// Why this job could never get past its first page.
    pub fn refusal(&self, job: &Job, url: &Url) -> Option<String> {
        let NextPage::Cursor { name, source } = &self.settings.next else {
            return None;
        };
        let own = cursor::own_value(name, job, url);
        let can_count = match (source, &own) {
            (Source::Reply(_) | Source::Header(_), _) | (Source::PlusItems, None) => true,
            // Some APIs count pages from 0 and some from 1, and a guess could skip one.
            (_, own) => own.as_deref().and_then(cursor::number).is_some(),
        };
        if !can_count {
            return Some(format!(
                "--next-page counts `{}`; give the job its first value, a whole number",
                printable(name)
            ));
        }
        cursor::set(
            &Cursor {
                name: name.clone(),
                json: "0".into(),
            },
            &mut job.clone(),
            &mut url.clone(),
        )
        .err()
    }

    /// What a successful reply means for its job.
    pub fn after(&self, exchange: &Exchange, asked: &Asked, base: &Base, now: Time) -> Verdict {
        // Such as a 404 past the last page, which `--done-on` has made a success.
        if exchange.status >= 300 || exchange.status == 204 {
            return Verdict::Done;
        }
        let Reading { lead, more, items } = match self.read(exchange, asked) {
            Ok(reading) => reading,
            Err(failed) => return failed,
        };
        let is_constant = lead
            .as_ref()
            .is_some_and(|lead| asked.is_repeated_by(lead, base));
        if let Some(page) = asked
            .page
            .filter(|page| asked.has_lost_reply && (is_constant || page.is_constant))
        {
            let page = Some(Box::new(Page {
                is_constant: true,
                ..page.clone()
            }));
            let step = Some(Step {
                page,
                ..Step::to(asked.url.clone(), now)
            });
            return Verdict::DeadEnd {
                step,
                cause: SKIPPED.into(),
            };
        }
        // A count has no other end, and neither has a cursor that never changes.
        let is_empty = items.as_ref().is_some_and(|items| items.count == 0);
        let ends_here = is_empty && more.is_none() && (is_constant || self.settings.next.counts());
        let Some(lead) = lead.filter(|_| !ends_here) else {
            return Verdict::Done;
        };
        let hash = items.filter(|_| !is_empty).map(|items| items.hash);
        let (url, page) = match self.next_page(lead, hash, asked, base) {
            Ok(next) => next,
            Err(cause) => return Verdict::DeadEnd { step: None, cause },
        };
        let none = BTreeSet::new();
        let earlier = asked.page.map_or(Some(&none), |page| page.fields.as_ref());
        let page = Page {
            follows_html: exchange.is_web_page(),
            empties: if is_empty {
                asked.page.map_or(0, |page| page.empties) + 1
            } else {
                0
            },
            fields: earlier.and_then(|earlier| reply::fields(&exchange.text, earlier)),
            is_constant,
            ..page
        };
        if page.empties >= MOST_EMPTY {
            let cause = format!(
                "{MOST_EMPTY} pages in a row had no items, and each named another; if an \
                 empty page is the end, give --last-if or --more-if"
            );
            return Verdict::DeadEnd { step: None, cause };
        }
        let step = Step {
            page: Some(Box::new(page)),
            ..Step::to(url, now)
        };
        if step.page_number() > self.settings.max_pages {
            let cause = format!(
                "it has more pages than --max-pages {}",
                self.settings.max_pages
            );
            return Verdict::DeadEnd {
                step: Some(step),
                cause,
            };
        }
        Verdict::Next {
            step,
            after: Default::default(),
        }
    }

    fn read(&self, exchange: &Exchange, asked: &Asked) -> Result<Reading, Verdict> {
        if exchange.output.truncated && exchange.stream.is_none() {
            return Err(rejected(reply::TOO_LONG));
        }
        let Settings {
            next, items: place, ..
        } = &self.settings;
        let items = place
            .as_ref()
            .map(|place| self.items(place, exchange))
            .transpose()?;
        let count = items.as_ref().map(|items| items.count);
        let more = self.has_more(exchange)?;
        let lead = if more == Some(false) {
            None
        } else {
            self.lead(exchange, asked, count.unwrap_or(0))?
        };
        let has_items = || {
            items.as_ref().map_or_else(
                || reply::holds_a_list(&exchange.text, json::DEEPEST),
                |items| items.is_there,
            )
        };
        let has_cursor = match next {
            NextPage::Url(place)
            | NextPage::Cursor {
                source: Source::Reply(place),
                ..
            } => lead.is_some() || place.first(&exchange.text).is_some(),
            _ => lead.is_some() && !next.counts(),
        };
        let says_nothing = more.is_none() && !has_cursor;
        if says_nothing && asked.finds_new_field(&exchange.text) && !has_items() {
            return Err(Verdict::failed(Fault::Retry, A_COMPLAINT));
        }

        let names_more = more == Some(true) || (lead.is_some() && !next.counts());
        let lacks_items =
            asked.page.is_none() && items.as_ref().is_some_and(|items| !items.is_there);
        if let Some(place) = place.as_ref().filter(|_| lacks_items)
            && (names_more || reply::holds_items(&exchange.text, json::DEEPEST))
        {
            return Err(rejected(format!(
                "--items {place} is not in the first page, which is not an empty one; check it against the reply"
            )));
        }
        let hash = items
            .as_ref()
            .filter(|items| items.count > 0)
            .map(|items| &items.hash);
        let mut seen = asked.page.iter().flat_map(|page| &page.seen);
        if lead.is_some()
            && let Some((earlier, _)) = seen.find(|(_, seen)| Some(seen) == hash)
        {
            return Err(rejected(format!(
                "page {} has the same items as page {earlier}; if that is the end, give --more-if or --last-if",
                asked.number()
            )));
        }
        let is_unexpected_html = exchange.is_web_page()
            && !exchange.headers.contains_key(LINK)
            && !asked.page.is_some_and(|page| page.follows_html);
        match (lead, more) {
            (None, Some(true)) => Err(rejected(format!(
                "--more-if or --last-if says that a page follows, and --next-page {next} finds none"
            ))),
            (None, _) if is_unexpected_html => Err(Verdict::failed(Fault::Retry, A_WEB_PAGE)),
            (lead, more) => Ok(Reading { lead, more, items }),
        }
    }

    /// Whether the reply says that a page follows, if it says.
    fn has_more(&self, exchange: &Exchange) -> Result<Option<bool>, Verdict> {
        let more = reply::flag(self.settings.more_if.as_ref(), exchange)?;
        let is_last = reply::flag(self.settings.last_if.as_ref(), exchange)?;
        Ok(more
            .into_iter()
            .chain(is_last.map(|is_last| !is_last))
            .min())
    }

    fn lead(
        &self,
        exchange: &Exchange,
        asked: &Asked,
        items: u64,
    ) -> Result<Option<Lead>, Verdict> {
        let (name, source) = match &self.settings.next {
            NextPage::Link => return Ok(link::next(&exchange.headers).map(Lead::Url)),
            NextPage::Url(place) => {
                let url = self
                    .value(place, exchange)?
                    .map(|url| serde_json::from_str(url.get()));
                return Ok(url
                    .transpose()
                    .map_err(|_| rejected(format!("{place} is not a URL")))?
                    .map(Lead::Url));
            }
            NextPage::Cursor { name, source } => (name, source),
        };
        let counted = |step: u64| {
            let sum = cursor::counted(&asked.cursor(name).unwrap_or("0".into()), step);
            sum.ok_or_else(|| {
                rejected(format!(
                    "--next-page counts `{}`, which is not a whole number",
                    printable(name)
                ))
            })
        };
        let json = match source {
            Source::Reply(place) => self.value(place, exchange)?.map(|value| value.get().into()),
            Source::Header(header) => {
                let value = exchange.header(header.as_str());
                self.note(value.is_some());
                // Salesforce ends with the text `null`.
                value
                    .filter(|value| !matches!(*value, "" | "null"))
                    .map(json::string)
            }
            Source::PlusOne => Some(counted(1)?),
            Source::PlusItems => Some(counted(items)?),
        };
        Ok(json.map(|json| {
            Lead::Cursor(Cursor {
                name: name.clone(),
                json,
            })
        }))
    }

    /// Many APIs leave an empty list out.
    fn items(&self, place: &Pointer, exchange: &Exchange) -> Result<Items, Verdict> {
        let found = reply::find(place, exchange)?;
        if found.is_none() || self.settings.next.counts() {
            self.note(found.is_some());
        }
        let array = found
            .as_deref()
            .map(RawValue::get)
            .filter(|items| *items != "null")
            .unwrap_or("[]");
        let elements = json::elements(array)
            .map_err(|_| rejected(format!("--items {place} is not an array in the reply")))?;
        Ok(Items {
            is_there: found.is_some(),
            count: elements.len() as u64,
            hash: fingerprint(&[array]),
        })
    }

    /// `None` for a value that means the end.
    fn value<'a>(
        &self,
        place: &Pointer,
        exchange: &'a Exchange,
    ) -> Result<Option<Found<'a>>, Verdict> {
        let value = reply::find(place, exchange)?;
        self.note(value.is_some());
        Ok(value.filter(|value| !reply::is_nothing(value)))
    }

    fn note(&self, is_found: bool) {
        self.has_replied.store(true, Ordering::Relaxed);
        self.has_found.fetch_or(is_found, Ordering::Relaxed);
    }

    /// A page is known by its `items`. Without any, it is known by what asks for it.
    fn next_page(
        &self,
        lead: Lead,
        items: Option<String>,
        asked: &Asked,
        base: &Base,
    ) -> Result<(Url, Page), String> {
        let (url, cursor) = match lead {
            Lead::Url(url) => {
                let mut url = base
                    .follow(asked.url, &url)
                    .ok_or("its next page is outside --base-url")?;
                asked.keys.remove_from(&mut url);
                (url, None)
            }
            Lead::Cursor(cursor) => (asked.first_url.clone(), Some(cursor)),
        };
        let request = cursor
            .as_ref()
            .map_or(url.as_str(), |cursor| cursor.json.trim_matches('"'));
        if request.len() > LONGEST_POSITION {
            return Err("what asks for its next page is over 32 KiB".into());
        }
        let number = asked.number() + 1;
        let mut seen = asked.page.map_or_else(
            || vec![(1, self.first_request(asked))],
            |page| page.seen.clone(),
        );
        let known_as = items.map_or_else(
            || (number, fingerprint(&[request])),
            |items| (number - 1, items),
        );
        if seen.iter().any(|(_, earlier)| *earlier == known_as.1) {
            return Err("its next page is one that it has had already; if its cursor never changes, give --items".into());
        }
        seen.push(known_as);
        seen.retain(|(page, _)| page.is_power_of_two() || page + REMEMBERED > number);
        Ok((
            url,
            Page {
                number,
                cursor,
                seen,
                ..Page::default()
            },
        ))
    }

    fn first_request(&self, asked: &Asked) -> String {
        let request = match &self.settings.next {
            NextPage::Cursor { name, .. } => asked.cursor(name).unwrap_or_default(),
            _ => asked.first_url.to_string(),
        };
        fingerprint(&[request.trim_matches('"')])
    }
}

/// A mistyped pointer would make every first page look like the last.
impl Drop for Paging {
    fn drop(&mut self) {
        if *self.has_replied.get_mut() && !*self.has_found.get_mut() {
            tracing::warn!(
                "no reply had what --next-page or --items points at, so each job had one page; check them against a result"
            );
        }
    }
}

fn rejected(cause: impl Into<Cause>) -> Verdict {
    Verdict::failed(Fault::Rejected, cause)
}
