//! Standard error, written by a thread of its own, so that a reader that stalls cannot stall the batch.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use indicatif::MultiProgress;

use crate::engine::clock::Clock;
use crate::model::text::plural;
use crate::model::time::{ms, secs};

const MOST_WAITING: usize = 4096;
/// How long the exit waits for a reader, who may never come back.
const WAIT_FOR_READER: Duration = secs(3);
/// A disk that stalls does come back, and the last lines say why the run ended.
const WAIT_FOR_DISK: Duration = secs(60);

type Chore = Box<dyn FnOnce() + Send>;

pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
/// Whether even messages for people are written as lines of the log.
pub static ONLY_JSON: AtomicBool = AtomicBool::new(false);
static DROPPED: AtomicU64 = AtomicU64::new(0);
static CHORES: LazyLock<SyncSender<Chore>> = LazyLock::new(|| {
    let (sender, chores) = mpsc::sync_channel(MOST_WAITING);
    std::thread::spawn(move || serve(&chores));
    sender
});

fn serve(chores: &Receiver<Chore>) {
    for chore in chores {
        if let dropped @ 1.. = DROPPED.swap(0, Ordering::Relaxed) {
            let lines = plural(dropped, "line");
            let notice =
                format!("dropped {lines} of the log, because standard error was not being read");
            write_now(as_line("WARN", &notice).as_bytes());
        }
        chore();
    }
}

fn write_now(bytes: &[u8]) {
    // A closed standard error is no reason to stop a batch.
    _ = BARS.suspend(|| io::stderr().write_all(bytes));
}

/// Draws on the writing thread. Returns false if that is too far behind.
pub fn draw(chore: impl FnOnce() + Send + 'static) -> bool {
    CHORES.try_send(Box::new(chore)).is_ok()
}

fn patience_with(stream: impl AsFd) -> Duration {
    let file = stream.as_fd().try_clone_to_owned().map(File::from);
    match file.and_then(|file| file.metadata()) {
        Ok(found) if found.is_file() => WAIT_FOR_DISK,
        _ => WAIT_FOR_READER,
    }
}

/// Waits for all that has been written to be taken.
pub fn flush() {
    let (done, is_done) = mpsc::channel();
    for _ in 0..patience_with(io::stderr()).as_millis() / 10 {
        let done = done.clone();
        draw(move || _ = done.send(()));
        if is_done.recv_timeout(ms(10)).is_ok() {
            return;
        }
    }
}

/// Each write is one line, which goes above the progress bar or is dropped.
pub struct Lines;

impl Write for Lines {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = bytes.to_vec();
        if !draw(move || write_now(&line)) {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn as_line(level: &str, message: &str) -> String {
    if !ONLY_JSON.load(Ordering::Relaxed) {
        return format!("{message}\n");
    }
    let timestamp = Clock::system().now().rfc3339();
    format!(
        "{}\n",
        serde_json::json!({"timestamp": timestamp, "level": level, "message": message})
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_exit_outwaits_a_stalled_disk_but_not_a_stalled_reader() {
        let (_reader, pipe) = io::pipe().unwrap();
        assert!(patience_with(pipe) <= secs(3));
        assert!(patience_with(tempfile::tempfile().unwrap()) >= secs(30));
    }
}
