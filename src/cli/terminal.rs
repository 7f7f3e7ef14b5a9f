//! Logs, and messages for people.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_trait::async_trait;
use console::style;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use super::once::Once;
use super::stderr::{self, BARS, Lines, as_line};
use crate::aws;
use crate::aws::Clients;
use crate::aws::results_bucket::S3Sink;
use crate::engine::clock::Clock;
use crate::engine::sink::{Sink, joined};
use crate::files::sink::{FileSink, Role};
use crate::model::location::Location;
use crate::model::time::ms;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Level {
    Error,
    Warn,
    Info,
    Debug,
}

/// Results for a standard output that is the terminal too.
struct Screen;

#[async_trait]
impl Sink for Screen {
    fn linger(&self) -> Duration {
        ms(100)
    }

    async fn write(&self, lines: &[Arc<str>]) -> anyhow::Result<()> {
        let bytes = joined(lines);
        Ok(
            tokio::task::spawn_blocking(move || BARS.suspend(|| io::stdout().write_all(&bytes)))
                .await??,
        )
    }
}

pub fn is_interactive() -> bool {
    io::stderr().is_terminal()
}

/// From here on, off a terminal, every line of standard error is JSON. Programs read a service's log.
pub fn become_a_service() {
    stderr::ONLY_JSON.store(!is_interactive(), Ordering::Relaxed);
}

pub fn say(line: impl AsRef<str>) {
    _ = Lines.write(as_line("INFO", line.as_ref()).as_bytes());
}

pub fn complain(error: &anyhow::Error) {
    if stderr::ONLY_JSON.load(Ordering::Relaxed) {
        _ = Lines.write(as_line("ERROR", &format!("{error:#}")).as_bytes());
        return;
    }
    let hint = format!("\n{} ", style("hint:").cyan().for_stderr());
    say(format!(
        "{} {}",
        style("error:").red().bold().for_stderr(),
        format!("{error:#}").replace("\nhint: ", &hint)
    ));
}

/// Readable on a terminal, and JSON otherwise.
pub fn start_logging(level: Level) {
    if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
        console::set_colors_enabled(false);
        console::set_colors_enabled_stderr(false);
    }
    let level = match level {
        Level::Error => LevelFilter::ERROR,
        Level::Warn => LevelFilter::WARN,
        Level::Info => LevelFilter::INFO,
        Level::Debug => LevelFilter::DEBUG,
    };
    // Libraries stay silent. The logs of the SDK and the HTTP client hold headers and URLs.
    let libraries = [
        "aws", "hyper", "h2", "reqwest", "rusqlite", "rustls", "tracing",
    ]
    .map(|prefix| (prefix, LevelFilter::OFF));
    let logs = tracing_subscriber::registry()
        .with(Targets::new().with_default(level).with_targets(libraries));
    let format = tracing_subscriber::fmt::layer()
        .with_writer(|| Lines)
        .with_target(false);
    // An embedding program may have set up its own.
    _ = if is_interactive() {
        let format = format
            .without_time()
            .with_ansi(console::colors_enabled_stderr());
        let once = (level != LevelFilter::DEBUG).then(Once::default);
        logs.with(format).with(once).try_init()
    } else {
        logs.with(
            format
                .json()
                .flatten_event(true)
                .with_current_span(false)
                .with_span_list(false),
        )
        .try_init()
    };
}

/// Opens `out`, above the progress bar if it is the terminal.
pub async fn open_sink(
    out: &Location,
    role: Role,
    near: Option<&dyn Clients>,
    clock: &Clock,
) -> anyhow::Result<Option<Arc<dyn Sink>>> {
    Ok(Some(match out {
        Location::Nowhere => return Ok(None),
        Location::Standard if io::stdout().is_terminal() => Arc::new(Screen),
        Location::Standard => Arc::new(FileSink::stdout(role)?),
        Location::File(path) => Arc::new(FileSink::open(path, role)?),
        Location::S3(location) => {
            Arc::new(S3Sink::open(aws::folder(location, near).await?, clock.clone()).await?)
        }
    }))
}

/// Prints for a command whose exit code says more than its output, and must survive a reader that has left.
pub fn print(line: impl std::fmt::Display) -> io::Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}
