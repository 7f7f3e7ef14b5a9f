//! `--bulk`: one request made of several jobs, and its reply taken apart again.

use http::HeaderMap;
use serde_json::value::RawValue;

use super::answers::{self, Asked, Paired};
use super::frame::{Frame, NO_TENANT};
use crate::engine::handler::{Output, Reply, SMALL, Verdict};
use crate::http::exchange::Exchange;
use crate::http::wire::Wire;
use crate::model::cause::{Cause, Kind};
use crate::model::fault::{Fault, Reach};
use crate::model::job::{Job, MOST_HEADERS, fingerprint, header};
use crate::model::json;
use crate::model::message::{Seat, Stamp};
use crate::model::pointer::Pointer;
use crate::model::secrets::Secrets;
use crate::model::tenant::Tenant;
use crate::model::text::with_reply;
use crate::policy::bulk::Piece;
use crate::policy::replies::advice::Advice;
use crate::policy::replies::meaning::Meaning;
use crate::policy::tokens;

const UNSURE: &str = "the API took the request, and this job's answer is unsure";
const TOO_LONG: &str = "the reply is too long to read; raise --max-body, or lower --bulk";
const MISPLACED_RULE: &str = "--dead-on matches the whole reply, and no answer in it; write its pointer \
    from the start of one answer";
pub const JSON_LINES: &str = "application/x-ndjson";

#[derive(Clone, Default)]
pub struct Bulk {
    pub frame: Frame,
    /// Where the reply has an answer for each job. Without it, the reply speaks for them all.
    pub answers: Option<Pointer>,
    /// The field that a job's body and its answer share. Without it, they are in the same order.
    pub key: Option<Pointer>,
    /// With `--cost tokens`, what the frame costs.
    pub base_cost: u64,
}

impl Bulk {
    pub fn counting_tokens(self) -> Bulk {
        let empty = self.frame.around(&[], "tenant".parse().ok().as_ref());
        Bulk {
            base_cost: empty.map_or(0, |body| tokens::cost(body.get())),
            ..self
        }
    }

    pub fn piece(
        &self,
        job: &Job,
        stamp: &Stamp,
        tenant: Option<&Tenant>,
    ) -> Result<Piece, String> {
        let body = job
            .body
            .as_ref()
            .ok_or("it has no body, and --bulk sends the jobs' bodies")?;
        if tenant.is_none() && self.frame.names_tenant() {
            return Err(NO_TENANT.into());
        }
        let key = |field: &Pointer| {
            answers::key_of(field, body)
                .ok_or_else(|| format!("its body has no text or number at --bulk-key {field}"))
        };
        let step = stamp.next.as_ref().map(|step| (&step.url, step.since));
        let shared = serde_json::to_string(&(
            job.method()?.as_str(),
            &job.url,
            &job.query,
            &job.headers,
            &stamp.half,
            step,
        ))
        .expect("a job is JSON");
        Ok(Piece {
            route: fingerprint(&[&shared]),
            key: self.key.as_ref().map(key).transpose()?,
            bytes: body.get().len(),
            base_cost: self.base_cost,
        })
    }

    /// The first job, with the bodies of all. Each comes as its message's body and its stamp.
    pub fn merge(
        &self,
        jobs: &[(&str, &Stamp)],
        tenant: Option<&Tenant>,
    ) -> Result<(Job, Vec<Asked>), String> {
        let body = |(text, _): &(&str, &Stamp)| {
            Job::parse(text)?
                .body
                .ok_or_else(|| "a job has no body".to_owned())
        };
        let bodies = jobs.iter().map(body).collect::<Result<Vec<_>, _>>()?;
        let merged = Job {
            body: Some(self.frame.around(&bodies, tenant)?),
            ..Job::parse(jobs[0].0)?
        };
        let asked = |(index, body): (usize, Box<RawValue>)| {
            let seat = jobs[index].1.next.as_ref().and_then(|step| step.seat);
            Asked {
                body,
                seat: seat.unwrap_or(Seat {
                    index,
                    of: jobs.len(),
                }),
            }
        };
        Ok((merged, bodies.into_iter().enumerate().map(asked).collect()))
    }

    /// For a reply that ends the request.
    pub fn verdict(
        &self,
        asked: &[Asked],
        exchange: &mut Exchange,
        wire: &Wire,
        secrets: &Secrets,
    ) -> Verdict {
        let is_success = (200..300).contains(&exchange.status);
        let is_done = exchange.meaning == Meaning::Done;
        let place = self.answers.as_ref().filter(|_| is_done || is_success);
        let array = place
            .filter(|_| exchange.is_whole)
            .and_then(|place| place.first(&exchange.text));
        let answers = array
            .as_ref()
            .and_then(|array| json::elements(array.get()).ok());
        // A rule that only the whole reply matches is about the request, or was written for the wrong place.
        let is_ruled = |answer: &&RawValue| {
            wire.settings
                .rules
                .decide(exchange.status, answer.get(), true)
                .is_some()
        };
        let verdict = match (array.as_ref().zip(answers), place) {
            (Some((array, answers)), _) if is_done || answers.iter().any(is_ruled) => {
                let paired = match &self.key {
                    Some(field) => answers::by_key(field, asked, answers),
                    None => answers::by_order(asked, answers),
                };
                let reply =
                    |(job, paired)| self.reply_to(job, paired, array, exchange, wire, secrets);
                Verdict::Each(asked.iter().zip(paired).map(reply).collect())
            }
            (Some(_), _) if exchange.meaning == Meaning::Failed(Fault::Hopeless) => {
                unsure(MISPLACED_RULE)
            }
            // A refusal that --done-on accepts is about one job, and the others were not stored.
            _ if is_done && !is_success && asked.len() > 1 => {
                return Verdict::failed(Fault::Rejected, exchange.status_line());
            }
            (None, Some(_)) if is_success && !exchange.is_whole => unsure(TOO_LONG),
            (None, Some(place)) if is_success && is_done => {
                let why = format!("{UNSURE}: the reply has no array at --bulk-reply {place}");
                let text = with_reply(&why, exchange.output.body.as_deref().unwrap_or_default());
                Verdict::failed(Fault::Rejected, Cause::new(Kind::MissingAnswers, text))
                    .reaching(Reach::Taken)
            }
            _ => return exchange.verdict(),
        };
        // The whole reply holds other jobs' answers.
        exchange.output = Output {
            body: None,
            truncated: false,
            redacted: false,
            warning: None,
            is_base64: false,
            ..std::mem::take(&mut exchange.output)
        };
        verdict
    }

    fn reply_to(
        &self,
        job: &Asked,
        paired: Paired,
        array: &RawValue,
        exchange: &Exchange,
        wire: &Wire,
        secrets: &Secrets,
    ) -> Reply {
        let max_body = wire.settings.max_body;
        let output = |text: &str, most: usize| Output {
            request_id: exchange.output.request_id.clone(),
            room: exchange.output.room.clone(),
            ..Output::new(Some(exchange.status), text, most, secrets)
        };
        let answer = match paired {
            Ok(answer) => answer.get(),
            Err(why) => {
                // An API that leaves out a job that it rejects says why elsewhere.
                let key = self
                    .key
                    .as_ref()
                    .and_then(|field| answers::key_of(field, &job.body));
                let remarks = key
                    .map(|key| answers::remarks(&exchange.text, array, &key))
                    .unwrap_or_default();
                let output = output(&remarks, max_body.bytes.min(SMALL));
                let verdict = unsure(&with_reply(
                    &why,
                    output.body.as_deref().unwrap_or_default(),
                ));
                return Reply {
                    output,
                    ..verdict.into()
                };
            }
        };
        let output = output(answer, max_body.bytes);
        let is_too_long = output.truncated && !max_body.may_cut;
        let mut verdict = exchange.verdict_on_answer(
            answer,
            &wire.settings.rules,
            is_too_long,
            output.body.as_deref().unwrap_or_default(),
        );
        if let Verdict::Throttled { advice, .. } = &mut verdict {
            *advice = Advice::read(&headers_of(answer), wire.clock.now())
                .wait()
                .max(*advice);
        }
        Reply {
            output,
            ..verdict.into()
        }
    }
}

/// Microsoft Graph's answers, among others, each have their own.
fn headers_of(answer: &str) -> HeaderMap {
    let members = |object| json::members(object).unwrap_or_default();
    let headers = members(answer)
        .into_iter()
        .filter(|(name, _)| name == "headers")
        .flat_map(|(_, headers)| members(headers.get()));
    let headers = headers
        .take(MOST_HEADERS)
        .filter_map(|(name, value)| header(&name, &json::scalar(value)?).ok());
    headers.map(|header| (header.name, header.value)).collect()
}

fn unsure(why: &str) -> Verdict {
    Verdict::failed(Fault::Rejected, format!("{UNSURE}: {why}")).reaching(Reach::Taken)
}
