//! When the tests' own servers were not running, so that a request they saw late is not taken for one sent late.

use std::ops::Range;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::RUNTIME;

const BEAT: Duration = Duration::from_millis(10);
/// A longer gap between beats is a stall, and what waited through it is read within this time of its end.
const GAP: Duration = Duration::from_millis(50);

pub static STALLS: LazyLock<Stalls> = LazyLock::new(|| {
    RUNTIME.spawn(async {
        let mut last = Instant::now();
        loop {
            tokio::time::sleep(BEAT).await;
            let now = Instant::now();
            if now - last > GAP {
                STALLS.0.lock().push(last..now + GAP);
            }
            last = now;
        }
    });
    Stalls::default()
});

#[derive(Default)]
pub struct Stalls(Mutex<Vec<Range<Instant>>>);

impl Stalls {
    /// The earliest that a request can have been sent, if it was seen at `seen`.
    pub fn sent_after(&self, seen: Instant) -> Instant {
        let stalls = self.0.lock();
        let stall = stalls.iter().find(|stall| stall.contains(&seen));
        stall.map_or(seen, |stall| stall.start)
    }
}
