//! Which answer in the reply to a bulk request is which job's. None is ever guessed.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::model::json;
use crate::model::message::Seat;
use crate::model::pointer::Pointer;
use crate::model::text::{excerpt, plural};

/// A job of the request.
pub struct Asked {
    pub body: Box<RawValue>,
    pub seat: Seat,
}

/// A job's answer, or why it has no sure one.
pub type Paired<'a> = Result<&'a RawValue, String>;

pub fn key_of(field: &Pointer, json: &RawValue) -> Option<String> {
    json::scalar(&field.first(json.get())?)
}

pub fn by_order<'a>(asked: &[Asked], mut answers: Vec<&'a RawValue>) -> Vec<Paired<'a>> {
    let of = asked[0].seat.of;
    if answers.len() != of {
        let counts = format!(
            "the reply has {} for {}",
            plural(answers.len() as u64, "answer"),
            plural(of as u64, "job")
        );
        return vec![Err(counts); asked.len()];
    }
    sort_by_index(&mut answers);
    let answers: Vec<_> = asked.iter().map(|job| answers[job.seat.index]).collect();
    match shuffled_field(asked, &answers) {
        Some(field) => {
            let field = excerpt(&field, 80);
            vec![
                Err(format!(
                    "the answers' `{field}` shows that they are out of order; give --bulk-key /{field}"
                ));
                asked.len()
            ]
        }
        None => answers.into_iter().map(Ok).collect(),
    }
}

pub fn by_key<'a>(field: &Pointer, asked: &[Asked], answers: Vec<&'a RawValue>) -> Vec<Paired<'a>> {
    let keys: Vec<_> = asked
        .iter()
        .map(|job| key_of(field, &job.body).unwrap_or_default())
        .collect();
    let mut by_key: HashMap<&str, (usize, Vec<&RawValue>)> = HashMap::new();
    for key in &keys {
        by_key.entry(key).or_default().0 += 1;
    }
    for answer in answers {
        if let Some((_, found)) = key_of(field, answer).and_then(|key| by_key.get_mut(key.as_str()))
        {
            found.push(answer);
        }
    }
    let answer_to = |key: &String| match &by_key[key.as_str()] {
        (1, found) if found.len() == 1 => Ok(found[0]),
        (jobs, found) => Err(format!(
            "{} and {} have its value at --bulk-key {field}",
            plural(*jobs as u64, "job"),
            plural(found.len() as u64, "answer")
        )),
    };
    keys.iter().map(answer_to).collect()
}

/// Some APIs number their answers from 0, and make no promise of their order.
fn sort_by_index(answers: &mut [&RawValue]) {
    #[derive(Deserialize)]
    struct Numbered {
        index: usize,
    }

    let index = |answer: &&RawValue| {
        serde_json::from_str(answer.get())
            .map(|Numbered { index }| index)
            .ok()
    };
    let indices: Option<BTreeSet<_>> = answers.iter().map(index).collect();
    if indices.is_some_and(|indices| indices.into_iter().eq(0..answers.len())) {
        answers.sort_by_cached_key(index);
    }
}

/// A field that the answers repeat from the jobs' bodies, in another order.
fn shuffled_field(asked: &[Asked], answers: &[&RawValue]) -> Option<String> {
    let answers: Vec<_> = answers.iter().map(|answer| scalars(answer)).collect();
    let first = scalars(&asked[0].body);
    let names: Vec<_> = first
        .keys()
        .filter(|name| answers.iter().any(|answer| answer.contains_key(*name)))
        .collect();
    if names.is_empty() {
        return None;
    }
    let bodies: Vec<_> = asked.iter().map(|job| scalars(&job.body)).collect();
    let is_shuffled = |name: &&String| {
        let sent: BTreeSet<_> = bodies.iter().filter_map(|body| body.get(*name)).collect();
        let echoes = || {
            answers
                .iter()
                .zip(&bodies)
                .filter_map(|(answer, body)| Some((answer.get(*name)?, body.get(*name))))
        };
        let repeated: BTreeSet<_> = echoes().map(|(echo, _)| echo).collect();
        let is_repeated = repeated.len() == echoes().count() && repeated.is_subset(&sent);
        sent.len() == bodies.len() && is_repeated && echoes().any(|(echo, own)| Some(echo) != own)
    };
    names.into_iter().find(is_shuffled).cloned()
}

/// The texts and numbers in an object and in the objects just inside it, by their paths.
fn scalars(object: &RawValue) -> BTreeMap<String, String> {
    let members = |object| json::members(RawValue::get(object)).unwrap_or_default();
    let mut found = BTreeMap::new();
    for (name, value) in members(object) {
        if value.get().starts_with('{') {
            found.extend(members(value).into_iter().filter_map(|(inner, value)| {
                Some((format!("{name}/{inner}"), json::scalar(value)?))
            }));
        } else {
            found.extend(json::scalar(value).map(|value| (name, value)));
        }
    }
    found
}

/// What a reply says beside its `answers`: the entries that name `key`, or else all of it.
pub fn remarks(reply: &str, answers: &RawValue, key: &str) -> String {
    let mut members = json::members(reply).unwrap_or_default();
    members.retain(|(_, value)| !value.get().contains(answers.get()) || answers.get() == "[]");
    let entries = members
        .iter()
        .flat_map(|(_, value)| json::elements(value.get()).unwrap_or_default());
    let quoted = json::string(key);
    let named: Vec<_> = entries
        .map(RawValue::get)
        .filter(|entry| entry.contains(&quoted))
        .collect();
    match named[..] {
        [] if members.is_empty() => String::new(),
        [] => json::object(members.iter().map(|(name, value)| (name, value.get()))),
        _ => format!("[{}]", named.join(",")),
    }
}
