//! Many jobs in one request.

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use super::data::read_text;
use super::{idle, items};
use crate::files::input::placeholders;
use crate::http::requests::{Bulk, Frame};
use crate::model::pointer::Pointer;

pub const MOST_IN_BULK: i64 = 10_000;
const NO_REPLY: &str = "with --bulk, the API can take a request and still reject some of its rows\n\
    hint: point --bulk-reply at the array of answers, as in /results, or give --bulk-reply none if the reply speaks for all";

#[derive(clap::Args)]
#[command(next_help_heading = "Bulk")]
pub struct BulkFlags {
    /// Up to N jobs share one request, if their method, URL, headers and tenant are the same
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=MOST_IN_BULK))]
    bulk: Option<u32>,
    /// With --bulk, the request's body, in which "{jobs}" becomes the array of the jobs' bodies; it may hold {tenant} and {file:PATH}; or `lines`, for JSON Lines [default: that array alone]
    #[arg(long, value_name = "JSON", value_parser = frame)]
    bulk_body: Option<Frame>,
    /// With --bulk, the reply's array of answers; / if that is the whole reply, or `none` if the reply speaks for all the jobs
    #[arg(long, value_name = "/POINTER", value_parser = answers)]
    bulk_reply: Option<Answers>,
    /// With --bulk-reply, match answers to jobs by this field of both [default: by their order]
    #[arg(long, value_name = "/POINTER")]
    bulk_key: Option<Pointer>,
}

#[derive(Clone)]
struct Answers(Option<Pointer>);

fn answers(text: &str) -> Result<Answers, &'static str> {
    let is_none = text.trim().eq_ignore_ascii_case("none");
    (!is_none).then(|| items(text)).transpose().map(Answers)
}

fn frame(text: &str) -> Result<Frame, String> {
    if let Some(found) = placeholders(text).find(|found| !matches!(*found, "{jobs}" | "{tenant}")) {
        return Err(format!(
            "nothing fills `{found}`; a row's columns belong in --body-template"
        ));
    }
    Frame::parse(text, read_text)
}

impl BulkFlags {
    pub fn is_on(&self) -> bool {
        self.bulk.is_some()
    }

    /// In one request.
    pub fn most_jobs(&self) -> usize {
        self.bulk.unwrap_or(1) as usize
    }

    pub fn settings(&self) -> Result<Option<Bulk>> {
        if !self.is_on() {
            return Ok(None);
        }
        let Answers(answers) = self.bulk_reply.clone().context(NO_REPLY)?;
        ensure!(
            answers.is_some() || self.bulk_key.is_none(),
            idle("--bulk-key", "a pointer in --bulk-reply")
        );
        Ok(Some(Bulk {
            frame: self.bulk_body.clone().unwrap_or_default(),
            answers,
            key: self.bulk_key.clone(),
            base_cost: 0,
        }))
    }
}
