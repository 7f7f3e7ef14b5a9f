//! Keeps the board of paused and throttled tenants, for as long as any tenant has work.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use tokio::time::timeout_at;
use tokio_util::sync::CancellationToken;

use super::budget::{Budget, Pace};
use super::tenants::{State, Tenants};
use super::watch::Watch;
use crate::engine::store::{Document, keys};
use crate::model::time::{Time, ms};
use crate::policy::limits::tenant::Board;

const READS_EVERY: Duration = ms(1200);
const CALLS_APART: Duration = ms(300);

impl<P: Pace> Budget<P> {
    pub(super) async fn keep_board(&self, closing: &CancellationToken) {
        let document = Document::new(self.store.clone(), keys::tenants(&self.names.budget));
        self.watch(
            BoardWatch {
                budget: self,
                document,
                read_at: Time(0),
            },
            closing,
        )
        .await;
    }
}

struct BoardWatch<'a, P> {
    budget: &'a Budget<P>,
    document: Document<Board>,
    read_at: Time,
}

#[async_trait]
impl<P: Pace> Watch for BoardWatch<'_, P> {
    fn due(&self, is_last: bool, now: Time) -> Time {
        // The control document may know of an earlier process's last send.
        let has_control = self.budget.state.lock().heard_at.is_some();
        let state = self.budget.tenants.state.lock();
        match () {
            () if !state.news.is_empty() => now,
            () if is_last || state.entries.is_empty() => Time::NEVER,
            () if !has_control => now + ms(10),
            () if state.board.is_none() => now,
            () => self.read_at + READS_EVERY,
        }
    }

    async fn wait(&self, due: Time) {
        let Budget { tenants, meter, .. } = self.budget;
        _ = timeout_at(meter.clock.instant(due), tenants.board_is_due.notified()).await;
    }

    async fn sync(&mut self, _: bool) -> Result<Duration> {
        let tenants = &self.budget.tenants;
        let last_send = self.budget.state.lock().pace.earlier_send();
        tenants.sync(&mut self.document, last_send).await?;
        self.read_at = self.budget.now();
        tenants.forget_idle(self.read_at);
        Ok(CALLS_APART)
    }
}

impl Tenants {
    fn forget_idle(&self, now: Time) {
        let State {
            entries,
            board,
            changed,
            ..
        } = &mut *self.state.lock();
        entries.retain(|_, entry| !entry.account.can_be_forgotten(now));
        changed.retain(|tenant| entries.contains_key(tenant));
        board.take_if(|_| entries.is_empty());
    }

    async fn sync(&self, document: &mut Document<Board>, last_send: Time) -> Result<()> {
        let news = std::mem::take(&mut self.state.lock().news);
        let now = self.meter.clock.now();
        let post = |board: &mut Board| {
            news.iter()
                .for_each(|(tenant, refused)| board.throttle(tenant, *refused, now));
            board.clone()
        };
        let board = document.edit(post).await?;

        let state = &mut *self.state.lock();
        if state.board.as_ref() != Some(&board) {
            let was_paused = state.board.take().unwrap_or_default().paused;
            for tenant in board.paused.symmetric_difference(&was_paused) {
                let command = if board.paused.contains(tenant) {
                    "pause"
                } else {
                    "resume"
                };
                tracing::info!(
                    tenant = tenant.as_str(),
                    "obeying `drainer {command} --tenant`"
                );
            }
            for (tenant, entry) in &mut state.entries {
                entry.account.recall(last_send);
                entry.account.obey(tenant, &board);
                state.changed.insert(tenant.clone());
            }
            state.board = Some(board);
            state.last_send = last_send;
            self.opened.notify_waiters();
        }
        Ok(())
    }
}
