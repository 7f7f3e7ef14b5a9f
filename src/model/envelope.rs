//! Jobs that arrive wrapped by SNS or EventBridge.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::message::{Attribute, Message, key_of};

const NOT_SNS: &str =
    "not an SNS envelope: it has no `Message`; with raw message delivery, leave --envelope out";
const NOT_EVENTBRIDGE: &str = "not an EventBridge event: it has no `detail`";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Envelope {
    Sns,
    Eventbridge,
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

impl Envelope {
    pub fn open(self, text: &str) -> Result<Contents, &'static str> {
        match self {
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
