//! What tasks tell each other and their operators.

pub mod batches;
pub mod cancelled;
pub mod election;
pub mod health;
pub mod metrics;
pub mod observe;
pub mod report;

pub mod status;

use std::time::Duration;

use tokio_util::sync::CancellationToken;

/// Sleeps for `time`, and returns whether to go on.
pub async fn rest(time: Duration, closing: &CancellationToken) -> bool {
    closing
        .run_until_cancelled(tokio::time::sleep(time))
        .await
        .is_some()
}
