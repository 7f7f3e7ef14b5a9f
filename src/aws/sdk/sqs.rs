//! SQS.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use aws_config::retry::RetryConfig;
use aws_sdk_sqs::Client;
use aws_sdk_sqs::types::{
    self, BatchResultErrorEntry, ChangeMessageVisibilityBatchRequestEntry,
    DeleteMessageBatchRequestEntry, MessageAttributeValue, MessageSystemAttributeName as System,
    QueueAttributeName as Name, SendMessageBatchRequestEntry,
};

use super::{failure, timeouts};
use crate::aws::sqs::{BATCH, Entry, Outgoing, STAMP, Sqs, SqsApi, name_of};
use crate::model::error::{Transient, is_transient};
use crate::model::message::{Attribute, AttributeValue, Message};
use crate::model::text::excerpt;
use crate::model::time::{Time, ms, secs};

const MOST_BYTES: usize = 1 << 20;
const MOST_ATTRIBUTES: usize = 10;
const LONGEST_DELAY: Duration = secs(900);

struct SdkQueue {
    client: Client,
    /// For receives, made by the first. Every receive of one handle waits equally long.
    receiver: OnceLock<Client>,
    url: String,
    name: String,
    max_receives: Option<u32>,
    max_size: usize,
}

pub async fn open(client: Client, queue: &str) -> Result<Sqs> {
    let name = name_of(queue);
    ensure!(
        !name.ends_with(".fifo"),
        "`{name}` is a FIFO queue, and jobs here are independent and unordered\nhint: use a standard queue"
    );
    let mut calls = SdkQueue {
        url: find_url(&client, queue).await?,
        client,
        receiver: OnceLock::new(),
        name: name.into(),
        max_receives: None,
        max_size: MOST_BYTES,
    };
    let found = calls.attributes(vec![Name::All]).await?;
    let number = |name: Name| found.get(&name).and_then(|text| text.parse::<u64>().ok());
    let policy = found
        .get(&Name::RedrivePolicy)
        .filter(|policy| !policy.is_empty());
    let policy: serde_json::Value = serde_json::from_str(policy.map_or("{}", String::as_str))
        .context("the redrive policy is unreadable")?;
    calls.max_size = number(Name::MaximumMessageSize).map_or(MOST_BYTES, |size| size as usize);
    // A number or a string, as whoever set it wrote it.
    calls.max_receives = policy["maxReceiveCount"]
        .to_string()
        .trim_matches('"')
        .parse()
        .ok();
    Ok(Sqs {
        url: calls.url.clone(),
        name: name.into(),
        retention: secs(number(Name::MessageRetentionPeriod).unwrap_or(4 * 86_400)),
        dead_letter_arn: policy["deadLetterTargetArn"].as_str().map(Into::into),
        max_size: calls.max_size,
        calls: Arc::new(calls),
    })
}

async fn find_url(client: &Client, queue: &str) -> Result<String> {
    if queue.contains("://") {
        return Ok(queue.into());
    }
    let name = name_of(queue);
    let owner = queue.rsplit(':').nth(1);
    let ask = client
        .get_queue_url()
        .queue_name(name)
        .set_queue_owner_aws_account_id(owner.map(Into::into));
    let found = ask
        .send()
        .await
        .map_err(|error| failure("sqs:GetQueueUrl", &label(name), &error))?;
    found.queue_url.context("SQS gave no URL for the queue")
}

pub async fn tags(client: &Client, queue: &Sqs) -> Result<HashMap<String, String>> {
    let reply = client.list_queue_tags().queue_url(&queue.url).send().await;
    let reply = reply.map_err(|error| failure("sqs:ListQueueTags", &label(&queue.name), &error))?;
    Ok(reply.tags.unwrap_or_default())
}

fn label(name: &str) -> String {
    format!("the queue `{}`", excerpt(name, 80))
}

impl SdkQueue {
    async fn attributes(&self, names: Vec<Name>) -> Result<HashMap<Name, String>> {
        let reply = self
            .client
            .get_queue_attributes()
            .queue_url(&self.url)
            .set_attribute_names(Some(names))
            .send()
            .await;
        let reply =
            reply.map_err(|error| failure("sqs:GetQueueAttributes", &label(&self.name), &error))?;
        Ok(reply.attributes.unwrap_or_default())
    }
}

#[async_trait]
impl SqsApi for SdkQueue {
    async fn receive(&self, most: usize, wait: Duration, lease: Duration) -> Result<Vec<Message>> {
        // One attempt only, so that a shutdown never waits for a second receive.
        let patient = || {
            let config = self
                .client
                .config()
                .to_builder()
                .timeout_config(timeouts(wait + secs(4)));
            Client::from_conf(config.retry_config(RetryConfig::disabled()).build())
        };
        let ask = self
            .receiver
            .get_or_init(patient)
            .receive_message()
            .queue_url(&self.url)
            .max_number_of_messages(most.min(BATCH) as i32)
            .wait_time_seconds(whole_seconds(wait))
            .visibility_timeout(whole_seconds(lease))
            .message_attribute_names("All")
            .message_system_attribute_names(System::ApproximateReceiveCount)
            .message_system_attribute_names(System::ApproximateFirstReceiveTimestamp)
            .message_system_attribute_names(System::SentTimestamp)
            .message_system_attribute_names(System::DeadLetterQueueSourceArn)
            .message_system_attribute_names(System::MessageGroupId)
            .message_system_attribute_names(System::AwsTraceHeader);
        let reply = ask.send().await;
        let reply =
            reply.map_err(|error| failure("sqs:ReceiveMessage", &label(&self.name), &error))?;
        Ok(reply
            .messages
            .unwrap_or_default()
            .into_iter()
            .map(incoming)
            .collect())
    }

    async fn send(&self, messages: &[Outgoing]) -> Vec<Entry> {
        let mut outcomes = Vec::with_capacity(messages.len());
        while let rest @ [_, ..] = &messages[outcomes.len()..] {
            let mut bytes = 0;
            let fitting = rest.iter().take(BATCH).take_while(|message| {
                bytes += message.size();
                bytes <= MOST_BYTES
            });
            let count = fitting.count().max(1);
            let entries = rest[..count]
                .iter()
                .enumerate()
                .map(|(id, message)| request_entry(message, id))
                .collect();
            outcomes.extend(
                match self
                    .client
                    .send_message_batch()
                    .queue_url(&self.url)
                    .set_entries(Some(entries))
                    .send()
                    .await
                {
                    Ok(reply) => outcomes_of(
                        count,
                        reply.successful().iter().map(|entry| entry.id()),
                        reply.failed(),
                    ),
                    Err(error) => {
                        let error = failure("sqs:SendMessage", &label(&self.name), &error);
                        let entry = if is_transient(&error) {
                            Entry::Failed
                        } else {
                            Entry::Refused
                        };
                        vec![entry(error.to_string()); count]
                    }
                },
            );
        }
        outcomes
    }

    async fn delete(&self, receipts: &[&str]) -> Result<Vec<Entry>> {
        if receipts.is_empty() {
            return Ok(Vec::new());
        }
        let entry = |(id, receipt): (usize, &&str)| {
            DeleteMessageBatchRequestEntry::builder()
                .id(id.to_string())
                .receipt_handle(*receipt)
                .build()
        };
        let entries = receipts
            .iter()
            .enumerate()
            .map(entry)
            .collect::<Result<_, _>>()?;
        let reply = self
            .client
            .delete_message_batch()
            .queue_url(&self.url)
            .set_entries(Some(entries))
            .send()
            .await;
        let reply =
            reply.map_err(|error| failure("sqs:DeleteMessage", &label(&self.name), &error))?;
        Ok(outcomes_of(
            receipts.len(),
            reply.successful().iter().map(|entry| entry.id()),
            reply.failed(),
        ))
    }

    async fn hide(&self, changes: &[(&str, Duration)]) -> Result<Vec<Entry>> {
        if changes.is_empty() {
            return Ok(Vec::new());
        }
        let entry = |(id, (receipt, time)): (usize, &(&str, Duration))| {
            let entry = ChangeMessageVisibilityBatchRequestEntry::builder().id(id.to_string());
            entry
                .receipt_handle(*receipt)
                .visibility_timeout(whole_seconds(*time))
                .build()
        };
        let entries = changes
            .iter()
            .enumerate()
            .map(entry)
            .collect::<Result<_, _>>()?;
        let ask = self
            .client
            .change_message_visibility_batch()
            .queue_url(&self.url)
            .set_entries(Some(entries));
        // One attempt only, since a late second one could change a lease that is no longer ours.
        let once = aws_sdk_sqs::Config::builder().retry_config(RetryConfig::disabled());
        let reply = ask
            .customize()
            .config_override(once)
            .send()
            .await
            .map_err(|error| failure("sqs:ChangeMessageVisibility", &label(&self.name), &error))?;
        Ok(outcomes_of(
            changes.len(),
            reply.successful().iter().map(|entry| entry.id()),
            reply.failed(),
        ))
    }

    async fn counts(&self) -> Result<[u64; 3]> {
        let names = [
            Name::ApproximateNumberOfMessages,
            Name::ApproximateNumberOfMessagesNotVisible,
            Name::ApproximateNumberOfMessagesDelayed,
        ];
        let found = self.attributes(names.to_vec()).await?;
        let [Some(visible), Some(in_flight), Some(delayed)] =
            names.map(|name| found.get(&name)?.parse().ok())
        else {
            return Err(Transient(format!("SQS gave no counts for {}", label(&self.name))).into());
        };
        Ok([visible, in_flight, delayed])
    }

    fn fits(&self, message: &Outgoing) -> bool {
        message.size() <= self.max_size && message.attributes.len() <= MOST_ATTRIBUTES
    }

    fn max_receives(&self) -> Option<u32> {
        self.max_receives
    }
}

fn request_entry(message: &Outgoing, id: usize) -> SendMessageBatchRequestEntry {
    let attribute = |Attribute {
                         name,
                         data_type,
                         value,
                     }: &Attribute| {
        let builder = MessageAttributeValue::builder().data_type(data_type);
        let builder = match value {
            AttributeValue::Text(text) => builder.string_value(text),
            AttributeValue::Binary(bytes) => builder.binary_value(bytes.clone().into()),
        };
        (name.clone(), builder.build().expect("the type is set"))
    };
    let attributes = (!message.attributes.is_empty())
        .then(|| message.attributes.iter().map(attribute).collect());
    let trace = |header: &String| {
        let value = types::MessageSystemAttributeValue::builder()
            .data_type("String")
            .string_value(header);
        [(
            types::MessageSystemAttributeNameForSends::AwsTraceHeader,
            value.build().expect("the type is set"),
        )]
        .into()
    };
    let entry = SendMessageBatchRequestEntry::builder()
        .id(id.to_string())
        .message_body(&message.body);
    let entry = entry
        .set_message_attributes(attributes)
        .set_message_group_id(message.group.clone())
        .set_message_system_attributes(message.trace.as_ref().map(trace));
    entry
        .delay_seconds(whole_seconds(message.delay.min(LONGEST_DELAY)))
        .build()
        .expect("id and body are set")
}

fn outcomes_of<'a>(
    count: usize,
    passed: impl Iterator<Item = &'a str>,
    failed: &'a [BatchResultErrorEntry],
) -> Vec<Entry> {
    let failed = failed.iter().map(|entry| {
        let cause = excerpt(
            &format!(
                "SQS says {}: {}",
                entry.code(),
                entry.message().unwrap_or_default()
            ),
            200,
        );
        let lasting = entry.sender_fault() && !entry.code().contains("Throttl");
        (
            entry.id(),
            if lasting {
                Entry::Refused(cause)
            } else {
                Entry::Failed(cause)
            },
        )
    });
    let mut outcomes =
        vec![Entry::Failed("SQS did not answer for one entry of a batch".into()); count];
    for (id, outcome) in passed.map(|id| (id, Entry::Done)).chain(failed) {
        if let Some(slot) = id
            .parse()
            .ok()
            .and_then(|index: usize| outcomes.get_mut(index))
        {
            *slot = outcome;
        }
    }
    outcomes
}

fn incoming(raw: types::Message) -> Message {
    let mut system = raw.attributes.unwrap_or_default();
    let mut own = raw.message_attributes.unwrap_or_default();
    let stamp = own
        .remove(STAMP)
        .map(|value| value.string_value.unwrap_or_default());
    let attribute = |(name, value): (String, MessageAttributeValue)| Attribute {
        name,
        data_type: value.data_type,
        value: match value.binary_value {
            Some(bytes) => AttributeValue::Binary(bytes.into_inner()),
            None => AttributeValue::Text(value.string_value.unwrap_or_default()),
        },
    };
    let number = |name: System| system.get(&name).and_then(|text| text.parse::<u64>().ok());
    let sent_at = number(System::SentTimestamp).map(|millis| Time(0) + ms(millis));
    let mut message = Message {
        receipt: raw.receipt_handle.unwrap_or_default(),
        receive_count: number(System::ApproximateReceiveCount).unwrap_or(1) as u32,
        first_received: Time(0) + ms(number(System::ApproximateFirstReceiveTimestamp).unwrap_or(0)),
        moved_from: system.remove(&System::DeadLetterQueueSourceArn),
        group: system.remove(&System::MessageGroupId),
        trace: system.remove(&System::AwsTraceHeader),
        ..Message::new(
            raw.message_id.unwrap_or_default(),
            raw.body.unwrap_or_default(),
            stamp.as_deref(),
        )
    };
    message.stamp.sent_at = message.stamp.sent_at.or(sent_at);
    message.with_attributes(own.into_iter().map(attribute).collect())
}

fn whole_seconds(duration: Duration) -> i32 {
    duration.as_secs_f64().ceil() as i32
}
