//! Numbers and other people's text, made fit to show.

use std::path::Path;
use std::time::Duration;

/// `text` with anything that could move a terminal's cursor or reorder a line spelled out.
pub fn printable(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || reorders(c) {
            safe.extend(c.escape_default());
        } else {
            safe.push(c);
        }
    }
    safe
}

/// At most `most` characters of `text`, printable, with an ellipsis if it was cut.
pub fn excerpt(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => printable(&text[..end]) + "…",
        None => printable(text),
    }
}

pub fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// `word` as a shell would need it, for a command that someone may paste.
pub fn quoted(word: &str) -> String {
    printable(&shlex::try_quote(word).unwrap_or_default())
}

/// Whether it changes the direction of the text after it.
pub fn reorders(c: char) -> bool {
    matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// `12,345`.
pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// `1 job`, `12,345 jobs`.
pub fn plural(number: u64, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        count(number),
        if number == 1 { "" } else { "s" }
    )
}

/// The two largest units: `1h 5m`, `42s`.
pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        s @ 1..60 => format!("{s}s"),
        s @ 60..3600 => format!("{}m {}s", s / 60, s % 60).replace(" 0s", ""),
        s @ 3600..86_400 => format!("{}h {}m", s / 3600, s % 3600 / 60).replace(" 0m", ""),
        s => format!("{}d {}h", s / 86_400, s % 86_400 / 3600).replace(" 0h", ""),
    }
}

const UNITS: [(f64, &str); 4] = [(1.0, "s"), (60.0, "m"), (3600.0, "h"), (86_400.0, "d")];

/// A flow in the unit that keeps it at one or more: `29.4/s`, `12/m`.
pub fn flow(per_second: f64) -> String {
    let (scale, unit) = UNITS
        .into_iter()
        .find(|(scale, _)| per_second * scale >= 0.95)
        .unwrap_or(UNITS[0]);
    let shown = format!("{:.1}", per_second * scale);
    format!("{}/{unit}", shown.trim_end_matches(".0"))
}

/// A rate that `--rate` takes, in a unit large enough that `round` changes it little.
pub fn rate_near(per_second: f64, round: fn(f64) -> f64) -> String {
    let fits = |(scale, _): &(f64, &str)| per_second * scale >= 20.0;
    let (scale, unit) = UNITS.into_iter().find(fits).unwrap_or(UNITS[3]);
    format!("{}/{unit}", round(per_second * scale).max(1.0))
}

/// `cause`, and the start of what the API said, on one line.
pub fn with_reply(cause: &str, reply: &str) -> String {
    let start = &reply[..reply.floor_char_boundary(1000)];
    match start
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
        .as_str()
    {
        "" | "{}" => cause.into(),
        words => format!("{cause}: {}", excerpt(words, 160)),
    }
}

pub fn starts_in_any_case(text: &str, start: &str) -> bool {
    text.get(..start.len())
        .is_some_and(|it| it.eq_ignore_ascii_case(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_stay_text() {
        assert_eq!(printable("a\x1b[2J\u{9b}\n愛"), "a\\u{1b}[2J\\u{9b}\\n愛");
        assert_eq!(excerpt("愛してる", 2), "愛し…");
    }

    #[test]
    fn flows_pick_a_readable_unit() {
        assert_eq!(
            [29.43, 0.2, 1.0 / 3600.0, 0.0].map(flow),
            ["29.4/s", "12/m", "1/h", "0/s"]
        );
    }
}
