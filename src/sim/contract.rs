//! What the drain loop relies on, checked against every queue.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::queue::FakeSqs;
use crate::aws::queue::Settings;
use crate::engine::clock::Clock;
use crate::engine::queue::{Ack, Counts, Fate, Progress, Queue};
use crate::files::state::queue::SqliteQueue;
use crate::files::state::{Entry, Load, Loaded, Part, StateFile};
use crate::model::message::{Message, Stamp};
use crate::model::record::Ending;
use crate::model::time::secs;

const LEASE: Duration = secs(6);
const RECEIVE_WAIT: Duration = secs(1);

fn five_jobs() -> impl Iterator<Item = (String, Stamp)> {
    (0..5).map(|job| {
        (
            format!("愛 {job}"),
            Stamp {
                key: job.to_string(),
                batch: Some("b".into()),
                ..Stamp::default()
            },
        )
    })
}

async fn acknowledge(queue: &dyn Queue, message: &Message, stamp: Stamp, fate: Fate) {
    let mut batch = [Ack::new(Arc::new(message.clone()), stamp, fate)];
    queue.acknowledge(&mut batch).await.unwrap();
    assert_eq!(batch[0].progress, Progress::Acknowledged);
}

async fn next_message(queue: &dyn Queue) -> Message {
    let deadline = Instant::now() + LEASE * 3;
    loop {
        assert!(Instant::now() < deadline, "no message came");
        if let Some(message) = queue.receive(1).await.unwrap().pop() {
            return message;
        }
    }
}

/// `queue` holds [`five_jobs`].
async fn keeps_the_contract(queue: &dyn Queue) {
    let mut held = queue.receive(2).await.unwrap();
    assert_eq!(
        (held.len(), queue.counts().await.unwrap()),
        (
            2,
            Counts {
                visible: 3,
                leased: 2,
                delayed: 0
            }
        )
    );
    held.extend(queue.receive(10).await.unwrap());
    held.sort_by_key(|message| message.body.clone());
    assert!(
        held.iter()
            .map(|message| (
                message.body.clone(),
                Stamp {
                    sent_at: None,
                    ..message.stamp.clone()
                }
            ))
            .eq(five_jobs())
    );

    // An ended job is gone, and a returned one comes back at once.
    for (message, ending) in held.iter().zip([Ending::Done, Ending::Dead]) {
        acknowledge(
            queue,
            message,
            message.stamp.clone(),
            Fate::Ended {
                ending,
                result: "{}".into(),
            },
        )
        .await;
    }
    acknowledge(
        queue,
        &held[2],
        held[2].stamp.clone(),
        Fate::Returned { after: secs(0) },
    )
    .await;
    let again = next_message(queue).await;
    assert_eq!(again.body, held[2].body);
    acknowledge(
        queue,
        &again,
        again.stamp.clone(),
        Fate::Ended {
            ending: Ending::Done,
            result: "{}".into(),
        },
    )
    .await;

    // A deferred job comes back with its new stamp, and not early.
    let mut stamp = held[3].stamp.clone();
    let deferred_at = Instant::now();
    stamp.history.attempts = 2;
    acknowledge(
        queue,
        &held[3],
        stamp.clone(),
        Fate::Returned { after: secs(2) },
    )
    .await;
    assert_eq!(queue.counts().await.unwrap().total(), 2);
    let again = next_message(queue).await;
    assert!(deferred_at.elapsed() >= secs(2));
    assert_eq!((&again.body, &again.stamp), (&held[3].body, &stamp));
    acknowledge(
        queue,
        &again,
        stamp,
        Fate::Ended {
            ending: Ending::Done,
            result: "{}".into(),
        },
    )
    .await;

    // A renewed lease outlasts its length, and one left alone lapses, where leases can.
    for _ in 0..4 {
        assert_eq!(
            queue.renew(&[held[4].receipt.clone()]).await.unwrap(),
            [true]
        );
        assert!(queue.receive(10).await.unwrap().is_empty());
        sleep(secs(1)).await;
    }
    if queue.traits().lease.is_some() {
        let again = next_message(queue).await;
        assert_eq!((again.id, again.receive_count), (held[4].id.clone(), 2));
    }
}

#[tokio::test]
async fn sqlite() {
    let state = StateFile::in_memory().unwrap();
    let entry = |(body, stamp): (String, Stamp)| {
        Ok(Entry {
            id: stamp.key.clone(),
            part: Part::Chosen,
            is_named: true,
            request: String::new(),
            body,
            stamp,
        })
    };
    state
        .load(
            Load {
                input: Loaded {
                    digest: "digest".into(),
                    ..Loaded::default()
                },
                ..Load::default()
            },
            || five_jobs().map(entry),
            |_| Ok(()),
        )
        .unwrap();
    keeps_the_contract(&SqliteQueue::new(state, Clock::system())).await;
}

#[cfg(feature = "aws")]
#[tokio::test]
async fn sqs() {
    use aws_config::{BehaviorVersion, Region};
    use aws_sdk_sqs::config::Credentials;

    use crate::aws::Clients;
    use crate::aws::queue::SqsQueue;
    use crate::aws::sdk::Sdk;
    use crate::aws::sqs::Outgoing;
    use crate::emulator::EMULATOR;

    let loader = aws_config::defaults(BehaviorVersion::latest())
        .endpoint_url(&EMULATOR.url)
        .region(Region::new("us-east-1"));
    let config = loader
        .credentials_provider(Credentials::new("test", "test", None, None, "test"))
        .load()
        .await;
    let open = async |name: &str| {
        aws_sdk_sqs::Client::new(&config)
            .create_queue()
            .queue_name(name)
            .send()
            .await
            .unwrap();
        Sdk::new(config.clone()).queue(name).await.unwrap().calls
    };
    let queue = SqsQueue {
        name: "jobs".into(),
        queue: open("jobs").await,
        dead_letters: open("dead").await,
        settings: Settings {
            lease: LEASE,
            receive_wait: RECEIVE_WAIT,
        },
    };
    queue
        .queue
        .send(
            &five_jobs()
                .map(|(body, stamp)| Outgoing::new(body, stamp.to_json()))
                .collect::<Vec<_>>(),
        )
        .await;
    keeps_the_contract(&queue).await;
    assert_eq!(queue.dead_letters.counts().await.unwrap(), [1, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn the_simulations_fake() {
    let sqs = FakeSqs::default();
    five_jobs().for_each(|(body, stamp)| sqs.add(body, stamp));
    keeps_the_contract(&sqs.queue(
        0,
        Settings {
            lease: LEASE,
            receive_wait: RECEIVE_WAIT,
        },
    ))
    .await;
}
