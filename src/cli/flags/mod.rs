//! Groups of flags that several commands share, and the values that they take.

mod allow;
mod attempts;
mod bulk;
mod certificates;
mod credentials;
mod data;
pub mod defaults;
mod exports;
mod handler;
mod input;
mod limits;
mod output;
mod replies;
mod rows;
mod site;

use std::time::Duration;

use anyhow::{Result, anyhow};

pub use self::allow::AllowFlag;
pub use self::attempts::AttemptFlags;
pub use self::bulk::{BulkFlags, MOST_IN_BULK};
pub use self::credentials::CredentialFlags;
pub use self::exports::items;
pub use self::handler::{HandlerFlags, Surroundings, target, wire};
pub use self::input::InputFlags;
pub use self::limits::LimitFlags;
pub use self::output::OutputFlags;
pub use self::replies::ReplyFlags;
pub use self::rows::RowFlags;
pub use self::site::{
    DlqFlag, Given, QueueFlag, QueueOrState, ServiceFlag, TableFlags, UrgentFlag,
};
pub use crate::model::name::name;
use crate::model::text::{quoted, span};
use crate::model::time::secs;

pub const A_YEAR: Duration = secs(366 * 86_400);

/// Parses a duration from `least` to `most`.
pub fn duration(
    least: Duration,
    most: Duration,
) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text: &str| {
        let parsed = humantime::parse_duration(text.trim())
            .map_err(|_| "write a number and a unit, such as 500ms, 30s or 10m")?;
        let within = (least..=most).contains(&parsed).then_some(parsed);
        within.ok_or_else(|| format!("it must be from {} to {}", span(least), span(most)))
    }
}

/// A duration that SQS takes in seconds.
pub fn whole_seconds(least: u64, most: u64) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text: &str| {
        let parsed = duration(secs(least), secs(most))(text)?;
        (parsed.subsec_nanos() == 0)
            .then_some(parsed)
            .ok_or_else(|| "SQS takes only whole seconds".into())
    }
}

/// The error for a flag that would do nothing. Most are found by `cli::needs`, and the rest depend on a value.
pub fn idle(flag: &str, other: &str) -> anyhow::Error {
    anyhow!("{flag} does nothing without {other}\nhint: give {other}, or leave {flag} out")
}

/// The flags that have values, as they would be typed again, each after a space.
pub fn as_typed<'a>(flags: impl IntoIterator<Item = (&'a str, &'a Option<String>)>) -> String {
    let typed = |(flag, value): (&str, &Option<String>)| {
        Some(format!(" {flag} {}", quoted(value.as_ref()?)))
    };
    flags.into_iter().filter_map(typed).collect()
}
