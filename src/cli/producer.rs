//! Sends a checked file to SQS as one batch.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::Result;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::aws::cloud::Cloud;
use crate::aws::sqs::{BATCH, Entry, Outgoing, Sqs, forbidden_character};
use crate::engine::fleet::batches::{self, Count, Files};
use crate::engine::retry;
use crate::engine::store::{Document, keys};
use crate::files::input::{MOST_PROBLEMS, Problem, Row, Staged};
use crate::model::message::Stamp;
use crate::model::time::Time;

const CALLS_AT_ONCE: usize = 16;
const TRIES: u32 = 6;

pub struct Producer<'a> {
    pub staged: &'a Staged,
    pub cloud: &'a Cloud,
    /// The queue, or the urgent one.
    pub sqs: &'a Sqs,
    pub batch: &'a str,
    /// Its jobs all count as sent then, so that their rows decide their order.
    pub began: Time,
}

/// How sending went.
#[derive(Default)]
pub struct Sending {
    pub sent: u64,
    /// The jobs before this in the file have been tried.
    tried: u64,
    pub failed: BTreeSet<u64>,
    pub error: Option<anyhow::Error>,
}

/// One job of a call, and how it has fared so far.
struct Parcel {
    index: u64,
    message: Outgoing,
    entry: Option<Entry>,
}

impl Producer<'_> {
    /// The jobs that break SQS's own limits, which would otherwise stop the sending halfway.
    pub fn misfits(&self) -> Result<Vec<Problem>> {
        let sqs = self.sqs;
        let mut problems = Vec::new();
        for row in self.staged.rows() {
            let row = row?;
            let message = self.outgoing(&row);
            let cause = match forbidden_character(&row.body) {
                Some(character) => format!(
                    "SQS refuses the character {}; remove it",
                    character.escape_unicode()
                ),
                None if row.body.is_empty() => "SQS refuses an empty message".into(),
                None if sqs.fits(&message) => continue,
                None => format!(
                    "with its stamp it is {} bytes, and the queue takes {}",
                    message.size(),
                    sqs.max_size
                ),
            };
            problems.push(Problem {
                line: row.line,
                cause,
            });
            if problems.len() == MOST_PROBLEMS {
                break;
            }
        }
        Ok(problems)
    }

    /// Returns whether the table has the count. The jobs matter more, so a failure is only a warning.
    pub async fn count(&self, count: Count) -> bool {
        let Some(store) = self.cloud.store() else {
            return false;
        };
        let counts = [(self.batch.into(), count)].into();
        let added = batches::add(
            &store,
            &self.cloud.names.queue,
            counts,
            self.cloud.clock.now(),
        )
        .await;
        added
            .inspect_err(|error| warn!("the batch will not be counted: {error:#}"))
            .is_ok()
    }

    /// So that a scheduler's second try sends nothing.
    pub async fn note_file(&self) {
        let Some(store) = self.cloud.store() else {
            return;
        };
        let files = Document::<Files>::new(store, keys::files(&self.cloud.names.queue, self.batch));
        let files = files.expiring(self.began + batches::KEPT_FOR);
        if let Err(error) = files.insist(|files| files.add(&self.staged.digest())).await {
            warn!("the table will not know that this file was sent: {error:#}");
        }
    }

    /// Tells `progress` how many have been sent, after each call.
    pub async fn send(
        &self,
        stop: &CancellationToken,
        mut progress: impl AsyncFnMut(u64),
    ) -> Sending {
        let mut rows = self.staged.rows();
        let mut calls = FuturesUnordered::new();
        let mut sending = Sending::default();
        loop {
            // The first call goes alone, so that a missing permission is found with nothing sent.
            let most_calls = if sending.sent == 0 { 1 } else { CALLS_AT_ONCE };
            while calls.len() < most_calls && sending.error.is_none() && !stop.is_cancelled() {
                let next = rows.by_ref().take(BATCH).zip(sending.tried..);
                let parcels = next.map(|(row, index)| {
                    Ok(Parcel {
                        index,
                        message: self.outgoing(&row?),
                        entry: None,
                    })
                });
                match parcels.collect::<Result<Vec<_>>>() {
                    Ok(parcels) if parcels.is_empty() => break,
                    Ok(parcels) => {
                        sending.tried += parcels.len() as u64;
                        calls.push(self.deliver(parcels, stop));
                    }
                    Err(error) => sending.error = Some(error),
                }
            }
            let Some(parcels) = calls.next().await else {
                return sending;
            };
            for parcel in parcels {
                match parcel.entry.expect("each was tried").into_result() {
                    Ok(()) => sending.sent += 1,
                    Err(error) => {
                        sending.failed.insert(parcel.index);
                        sending.error.get_or_insert(error);
                    }
                }
            }
            progress(sending.sent).await;
        }
    }

    /// Tries each until it is sent or refused.
    async fn deliver(&self, parcels: Vec<Parcel>, stop: &CancellationToken) -> Vec<Parcel> {
        let parcels = Mutex::new(parcels);
        let is_open = |parcel: &Parcel| matches!(parcel.entry, None | Some(Entry::Failed(_)));
        let send_the_rest = || async {
            let rest: Vec<_> = parcels
                .lock()
                .iter()
                .filter(|it| is_open(it))
                .map(|it| it.message.clone())
                .collect();
            let entries = self.sqs.send(&rest).await;
            let failure = entries
                .iter()
                .find(|entry| matches!(entry, Entry::Failed(_)))
                .cloned();
            for (parcel, entry) in parcels
                .lock()
                .iter_mut()
                .filter(|it| is_open(it))
                .zip(entries)
            {
                parcel.entry = Some(entry);
            }
            failure
                .filter(|_| !stop.is_cancelled())
                .map_or(Ok(()), Entry::into_result)
        };
        // Each parcel keeps its own last failure.
        _ = retry::up_to(TRIES, send_the_rest).await;
        parcels.into_inner()
    }

    pub fn save_unsent(&self, sending: &Sending, path: &Path) -> Result<()> {
        let mut file = BufWriter::new(
            File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(path)?,
        );
        for (row, index) in self.staged.rows().zip(0..) {
            if index >= sending.tried || sending.failed.contains(&index) {
                writeln!(file, "{}", row?.body.replace(['\r', '\n'], " "))?;
            }
        }
        Ok(file.flush()?)
    }

    fn outgoing(&self, row: &Row) -> Outgoing {
        let stamp = Stamp {
            sent_at: Some(self.began),
            ..row.stamp(self.batch)
        };
        Outgoing::new(row.body.clone(), stamp.to_json()).of_tenant(row.tenant.as_ref())
    }
}
