//! Jobs that arrive wrapped by SNS, EventBridge or S3.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use serde_json::value::RawValue;

use super::message::{Attribute, Message, key_of};

const NOT_SNS: &str =
    "not an SNS envelope: it has no `Message`; with raw message delivery, leave --envelope out";
const NOT_S3: &str = "not one of S3's notifications: it has no `Records` with an object's key";
const NOT_EVENTBRIDGE: &str = "not an EventBridge event: it has no `detail`";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Envelope {
    Sns,
    Eventbridge,
    S3,
    None,
}

#[derive(Deserialize)]
struct Notification {
    #[serde(rename = "MessageId")]
    id: Option<String>,
    #[serde(rename = "Message")]
    message: String,
    #[serde(rename = "MessageAttributes", default)]
    attributes: BTreeMap<String, NotifiedAttribute>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NotifiedAttribute {
    value: String,
}

pub struct Contents {
    /// The same for each delivery of one event.
    pub id: Option<String>,
    pub body: String,
    /// Those that SNS would have given the message itself, with raw delivery.
    pub attributes: Vec<Attribute>,
}

#[derive(Deserialize)]
struct BusEvent {
    id: Option<String>,
    detail: Box<RawValue>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BucketEvent {
    records: Option<Vec<Box<RawValue>>>,
    event: Option<String>,
}

/// The fields that only an envelope has.
#[derive(Deserialize)]
struct Marks {
    #[serde(rename = "TopicArn")]
    topic: Option<IgnoredAny>,
    #[serde(rename = "Message")]
    message: Option<IgnoredAny>,
    #[serde(rename = "detail-type")]
    detail_type: Option<IgnoredAny>,
    detail: Option<IgnoredAny>,
    #[serde(rename = "Records", default)]
    records: Vec<Source>,
}

#[derive(Deserialize)]
struct Source {
    #[serde(rename = "eventSource")]
    name: String,
}

/// Refuses a row or a job that is plainly still wrapped.
pub fn check_unwrapped(text: &str) -> Result<(), String> {
    let may_be_wrapped = ["\"TopicArn\"", "\"detail-type\"", "\"aws:s3\""]
        .iter()
        .any(|mark| text.contains(mark));
    let (service, flag) = match may_be_wrapped.then(|| serde_json::from_str(text)) {
        Some(Ok(Marks {
            topic: Some(_),
            message: Some(_),
            ..
        })) => ("SNS", "sns"),
        Some(Ok(Marks {
            detail_type: Some(_),
            detail: Some(_),
            ..
        })) => ("EventBridge", "eventbridge"),
        Some(Ok(Marks { records, .. })) if records.iter().any(|it| it.name == "aws:s3") => {
            ("S3", "s3")
        }
        _ => return Ok(()),
    };
    Err(format!(
        "it is in {service}'s envelope; give --envelope {flag}, or --envelope none to take it as it is"
    ))
}

/// S3's records, whether they came straight or through SNS. Its test message has none.
fn records(text: &str) -> Result<Vec<Box<RawValue>>, &'static str> {
    let inner = Envelope::Sns.open(text).map(|contents| contents.body);
    match serde_json::from_str(inner.as_deref().unwrap_or(text)) {
        Ok(BucketEvent {
            records: Some(records),
            ..
        }) => Ok(records),
        Ok(BucketEvent {
            event: Some(event), ..
        }) if event == "s3:TestEvent" => Ok(Vec::new()),
        _ => Err(NOT_S3),
    }
}

/// S3 writes an object's key as a form does.
fn with_plain_key(record: &RawValue) -> Option<String> {
    let mut record: Value = serde_json::from_str(record.get()).ok()?;
    let key = record.pointer_mut("/s3/object/key")?;
    let spaced = key.as_str()?.replace('+', " ");
    *key = percent_decode_str(&spaced).decode_utf8().ok()?.into();
    Some(record.to_string())
}

impl Envelope {
    /// If `text` does not hold just one job, an envelope for each that it holds.
    pub fn parts(self, text: &str) -> Option<Vec<String>> {
        let records = (self == Envelope::S3).then(|| records(text).ok())??;
        let part = |record: &RawValue| format!(r#"{{"Records":[{}]}}"#, record.get());
        (records.len() != 1).then(|| records.iter().map(|record| part(record)).collect())
    }

    pub fn open(self, text: &str) -> Result<Contents, &'static str> {
        match self {
            Envelope::None => Ok(Contents {
                id: None,
                body: text.into(),
                attributes: Vec::new(),
            }),
            Envelope::S3 => {
                let body = records(text)?
                    .first()
                    .and_then(|record| with_plain_key(record))
                    .ok_or(NOT_S3)?;
                // Each delivery has the same record, which has a sequencer.
                Ok(Contents {
                    id: Some("s3".into()),
                    body,
                    attributes: Vec::new(),
                })
            }
            Envelope::Sns => {
                let Notification {
                    id,
                    message,
                    attributes,
                } = serde_json::from_str(text).map_err(|_| NOT_SNS)?;
                let attributes = attributes
                    .into_iter()
                    .map(|(name, attribute)| Attribute::of_text(&name, attribute.value));
                Ok(Contents {
                    id,
                    body: message,
                    attributes: attributes.collect(),
                })
            }
            Envelope::Eventbridge => {
                let BusEvent { id, detail } =
                    serde_json::from_str(text).map_err(|_| NOT_EVENTBRIDGE)?;
                Ok(Contents {
                    id,
                    body: detail.get().into(),
                    attributes: Vec::new(),
                })
            }
        }
    }

    /// `message` as it would have come without its envelope.
    pub fn taken_off(self, message: &Message) -> Result<Message, String> {
        // Only `enqueue` stamps an id, and what it sends has no envelope.
        if message.stamp.id.is_some() {
            return Ok(message.clone());
        }
        let Contents {
            id,
            body,
            mut attributes,
        } = self.open(&message.body)?;
        attributes.extend(message.attributes.iter().cloned());
        let mut opened = Message {
            body,
            ..message.clone()
        }
        .with_attributes(attributes);
        // A copy that we made has its key already.
        if let Some(id) = id.filter(|_| message.stamp.key == message.id) {
            opened.stamp.key = key_of([&*id, &*opened.body]);
        }
        opened.flaw.clone().map_or(Ok(opened), Err)
    }
}
