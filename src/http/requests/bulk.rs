//! `--bulk`: one request made of several jobs, and its reply taken apart again.

use std::collections::HashMap;
use std::str::FromStr;

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::engine::handler::{Output, Reply, Verdict};
use crate::http::exchange::Exchange;
use crate::http::wire::{self, Wire};
use crate::model::cause::{Cause, Kind};
use crate::model::fault::{Failure, Fault, Reach};
use crate::model::job::{Job, fingerprint};
use crate::model::json;
use crate::model::pointer::Pointer;
use crate::model::secrets::Secrets;
use crate::model::text::{plural, with_reply};
use crate::policy::bulk::Piece;

use crate::policy::replies::meaning::Meaning;

const JOBS: &str = r#""{jobs}""#;
/// With these, one job may have spoilt the whole request.
const SPOILT: [u16; 3] = [400, 413, 422];
const UNSURE: &str = "the API took the request, and this job's answer is unsure";

/// The JSON before and after the array of the jobs' bodies.
#[derive(Clone, Default)]
pub struct Frame(String, String);

impl FromStr for Frame {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Frame, &'static str> {
        match text.split(JOBS).collect::<Vec<_>>()[..] {
            [before, after]
                if serde_json::from_str::<&RawValue>(&format!("{before}[{{}}]{after}")).is_ok()
                    && !before.ends_with('\\') =>
            {
                Ok(Frame(before.into(), after.into()))
            }
            _ => {
                Err(r#"write JSON that has "{jobs}" once, as a value, as in {"records": "{jobs}"}"#)
            }
        }
    }
}

#[derive(Clone, Default)]
pub struct Bulk {
    pub frame: Frame,
    /// Where the reply has an answer for each job.
    pub answers: Option<Pointer>,
    /// The field that a job's body and its answer share. Without it, they are in the same order.
    pub key: Option<Pointer>,
}

/// A request's jobs, as far as their answers need them.
pub struct Manifest {
    keys: Vec<Option<String>>,
}

impl Bulk {
    pub fn piece(&self, job: &Job) -> Result<Piece, String> {
        let body = job
            .body
            .as_ref()
            .ok_or("it has no body, and --bulk sends the jobs' bodies")?;
        let key = self.key_of(body);
        if let (Some(field), None) = (&self.key, &key) {
            return Err(format!(
                "its body has no text or number at --bulk-key {field}"
            ));
        }
        let rest =
            serde_json::to_string(&(job.method()?.as_str(), &job.url, &job.query, &job.headers))
                .expect("a job is JSON");
        Ok(Piece {
            route: fingerprint(&[&rest]),
            key,
            bytes: body.get().len(),
        })
    }

    fn key_of(&self, json: &RawValue) -> Option<String> {
        json::scalar(&self.key.as_ref()?.first(json.get())?)
    }

    /// The first job, with the bodies of all.
    pub fn merge<'a>(
        &self,
        mut jobs: impl Iterator<Item = &'a str>,
    ) -> Result<(Job, Manifest), String> {
        let mut merged = Job::parse(jobs.next().unwrap_or_default())?;
        let others = jobs.map(|job| Ok(Job::parse(job)?.body));
        let bodies = [Ok(merged.body.take())]
            .into_iter()
            .chain(others)
            .collect::<Result<Option<Vec<_>>, String>>()?;
        let bodies = bodies.ok_or("a job has no body")?;
        let Frame(before, after) = &self.frame;
        let array = Vec::from_iter(bodies.iter().map(|body| body.get())).join(",");
        merged.body = Some(
            RawValue::from_string(format!("{before}[{array}]{after}"))
                .map_err(|error| error.to_string())?,
        );
        Ok((
            merged,
            Manifest {
                keys: bodies.iter().map(|body| self.key_of(body)).collect(),
            },
        ))
    }

    /// `whole` is what the reply would mean for a single job.
    pub fn verdict(
        &self,
        whole: Verdict,
        manifest: &Manifest,
        exchange: &mut Exchange,
        wire: &Wire,
        secrets: &Secrets,
    ) -> Verdict {
        let is_refused = matches!(
            exchange.meaning,
            Meaning::Failed(Fault::Rejected | Fault::Hopeless)
        );
        if is_refused && SPOILT.contains(&exchange.status) && manifest.keys.len() > 1 {
            return Verdict::Split;
        }
        let is_taken = exchange.meaning == Meaning::Done || (200..300).contains(&exchange.status);
        let array = self
            .answers
            .as_ref()
            .filter(|_| is_taken && exchange.is_whole)
            .and_then(|place| place.first(&exchange.text));
        let answers = array
            .as_ref()
            .and_then(|array| json::elements(array.get()).ok());
        // A rule that only the whole reply matches is about the request, or was written for the wrong place.
        let wire::Settings {
            rules, max_body, ..
        } = &wire.settings;
        let is_ruled =
            |answer: &&RawValue| rules.decide(exchange.status, answer.get(), true).is_some();
        let answers = answers
            .filter(|answers| exchange.meaning == Meaning::Done || answers.iter().any(is_ruled));
        let verdict = match (answers, &self.answers, whole) {
            (Some(answers), ..) => {
                let judge = |found: Result<&RawValue, String>| {
                    let text = found.as_ref().map_or("", |answer| answer.get());
                    let output = Output {
                        request_id: exchange.output.request_id.clone(),
                        room: exchange.output.room.clone(),
                        ..Output::new(Some(exchange.status), text, max_body.bytes, secrets)
                    };
                    let is_too_long = output.truncated && !max_body.may_cut;
                    let shown = output.body.as_deref().unwrap_or_default();
                    let verdict = match found {
                        Ok(_) => exchange.verdict_on_answer(text, rules, is_too_long, shown),
                        Err(why) => unsure(&why),
                    };
                    Reply {
                        output,
                        ..verdict.into()
                    }
                };
                Verdict::Each(
                    self.pair(manifest, &answers)
                        .into_iter()
                        .map(judge)
                        .collect(),
                )
            }
            (None, _, Verdict::Next { .. }) => {
                unsure("its answer is at another URL, which is not followed for --bulk")
            }
            (None, Some(_), _) if is_taken && !exchange.is_whole => {
                unsure("the reply is too long to read; raise --max-body, or lower --bulk")
            }
            (None, Some(place), _) if exchange.meaning == Meaning::Done => {
                let why = format!("{UNSURE}: the reply has no array at --bulk-reply {place}");
                let text = with_reply(&why, exchange.output.body.as_deref().unwrap_or_default());
                Verdict::failed(Fault::Rejected, Cause::new(Kind::MissingAnswers, text))
                    .reaching(Reach::Taken)
            }
            (
                None,
                Some(_),
                Verdict::Failed(Failure {
                    fault: Fault::Hopeless,
                    ..
                }),
            ) if array.is_some() => unsure(
                "--dead-on matches the whole reply, and no answer in it; write its pointer from the start of one answer",
            ),
            (None, None, Verdict::Done) => Verdict::Done,
            (None, _, failed) => return failed,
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

    /// Each job's answer, or why it has no sure one.
    fn pair<'a>(
        &self,
        Manifest { keys }: &Manifest,
        answers: &[&'a RawValue],
    ) -> Vec<Result<&'a RawValue, String>> {
        let Some(field) = &self.key else {
            if is_out_of_order(answers) {
                return vec![
                    Err("the answers' `index` shows that they are out of order".into());
                    keys.len()
                ];
            }
            if answers.len() == keys.len() {
                return answers.iter().copied().map(Ok).collect();
            }
            return vec![
                Err(format!(
                    "the reply has {} for {}",
                    plural(answers.len() as u64, "answer"),
                    plural(keys.len() as u64, "job")
                ));
                keys.len()
            ];
        };
        let mut by_key: HashMap<String, (usize, Vec<&RawValue>)> = HashMap::new();
        for key in keys.iter().flatten() {
            by_key.entry(key.clone()).or_default().0 += 1;
        }
        for answer in answers {
            if let Some((_, found)) = self.key_of(answer).and_then(|key| by_key.get_mut(&key)) {
                found.push(answer);
            }
        }
        let answer_to = |key: &Option<String>| {
            let key = key.as_deref().unwrap_or_default();
            match by_key
                .get(key)
                .map_or((0, &[][..]), |(jobs, found)| (*jobs, &found[..]))
            {
                (1, [only]) => Ok(*only),
                (jobs, found) => Err(format!(
                    "{} and {} have its value at --bulk-key {field}",
                    plural(jobs as u64, "job"),
                    plural(found.len() as u64, "answer")
                )),
            }
        };
        keys.iter().map(answer_to).collect()
    }
}

/// Some APIs number their answers from 0, and make no promise of their order.
fn is_out_of_order(answers: &[&RawValue]) -> bool {
    #[derive(Deserialize)]
    struct Numbered {
        index: usize,
    }

    let index = |answer: &&RawValue| {
        serde_json::from_str(answer.get())
            .map(|Numbered { index }| index)
            .ok()
    };
    let Some(mut indices) = answers.iter().map(index).collect::<Option<Vec<_>>>() else {
        return false;
    };
    let was_sorted = indices.is_sorted();
    indices.sort();
    !was_sorted && indices.into_iter().eq(0..answers.len())
}

fn unsure(why: &str) -> Verdict {
    Verdict::failed(Fault::Rejected, format!("{UNSURE}: {why}")).reaching(Reach::Taken)
}
