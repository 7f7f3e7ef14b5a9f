//! `--done-on` and the other rules about replies.

use std::ops::RangeInclusive;
use std::str::FromStr;

use serde_json::Value;
use serde_json::value::RawValue;

use super::flaw::Flaw;
use crate::model::json;
use crate::model::pointer::Pointer;

const FORMS: &str = "write a status (404, 5xx), a body field (/errors, /error/code=17, \
    /status!=ok) or both (400:/error/code=17)";
const NEVER_MATCHES: &str = "it would never match, since a field is compared only by = or !=, and with \
    no wildcard; write /errors for a field that holds something, or \
    /status=4xx for a range";

/// A status, a field of the JSON body, or both.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    statuses: Option<RangeInclusive<u16>>,
    field: Option<Field>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Field {
    pointer: Pointer,
    test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Test {
    HoldsSomething,
    Is(String),
    /// A reply that lacks the field does not pass it.
    IsNot(String),
}

impl FromStr for Rule {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Rule, &'static str> {
        let (status, field) = match text.trim() {
            field if field.starts_with('/') => (None, Some(field)),
            text => text
                .split_once(':')
                .map_or((Some(text), None), |(status, field)| {
                    (Some(status), Some(field))
                }),
        };
        Ok(Rule {
            statuses: status
                .map(|status| parse_statuses(status).ok_or(FORMS))
                .transpose()?,
            field: field.map(Field::parse).transpose()?,
        })
    }
}

impl Rule {
    fn covers(&self, status: u16) -> bool {
        self.statuses
            .as_ref()
            .is_none_or(|statuses| statuses.contains(&status))
    }
}

fn parse_statuses(text: &str) -> Option<RangeInclusive<u16>> {
    let text = text.trim().to_ascii_lowercase();
    match text.strip_suffix("xx") {
        Some(class) => class
            .parse::<u16>()
            .ok()
            .filter(|c| (1..6).contains(c))
            .map(|c| c * 100..=c * 100 + 99),
        None => text
            .parse()
            .ok()
            .filter(|status| (100..600).contains(status))
            .map(|status| status..=status),
    }
}

impl Field {
    fn parse(text: &str) -> Result<Field, &'static str> {
        let (pointer, value) = match text.split_once('=') {
            Some((pointer, value)) => (pointer.trim(), Some(value.trim())),
            None => (text.trim(), None),
        };
        let is_pattern = |value: &str| value.starts_with(['=', '*', '~']) || value.ends_with('*');
        if pointer.contains(['<', '>']) || pointer.ends_with('~') || value.is_some_and(is_pattern) {
            return Err(NEVER_MATCHES);
        }
        let (pointer, test) = match (value, pointer.strip_suffix('!')) {
            (None, _) => (pointer, Test::HoldsSomething),
            (Some(value), None) => (pointer, Test::Is(value.into())),
            (Some(value), Some(pointer)) => (pointer, Test::IsNot(value.into())),
        };
        let pointer = pointer.parse().ok().filter(|_| pointer.starts_with('/'));
        Ok(Field {
            pointer: pointer.ok_or(FORMS)?,
            test,
        })
    }

    /// A body that was cut is searched as far as it goes. A whole one must be JSON.
    fn is_in(&self, body: &str, is_whole: bool) -> bool {
        holds(&self.pointer, body, is_whole, |found| match &self.test {
            Test::HoldsSomething => json::holds_something(found),
            Test::Is(value) => is(found.get(), value),
            Test::IsNot(value) => !is(found.get(), value),
        })
    }
}

/// A `value` such as `4xx` stands for every status of that class.
fn is(found: &str, value: &str) -> bool {
    // Parsing takes many times the memory of the text, and one this long cannot be equal.
    if found.len() > 6 * value.len() + 1000 {
        return false;
    }
    let status = found.trim_matches('"').parse().ok();
    let is_in_class = parse_statuses(value)
        .zip(status)
        .is_some_and(|(class, status)| class.len() > 1 && class.contains(&status));
    is_in_class
        || match serde_json::from_str(found) {
            Ok(Value::String(text)) => text == value,
            Ok(other) => serde_json::from_str::<Value>(value).is_ok_and(|wanted| wanted == other),
            Err(_) => false,
        }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Done,
    Dead,
    Retry,
    Unauthorized,
    Throttle,
}

/// The most specific rule that matches decides; among equals, the one that keeps the job.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    ranked: Vec<(Rule, Action)>,
    /// From `--require`.
    pub required: Vec<Pointer>,
}

impl Rules {
    pub fn new(mut rules: Vec<(Rule, Action)>) -> Rules {
        rules.sort_by_key(|(rule, action)| {
            let width = rule
                .statuses
                .as_ref()
                .map_or(usize::MAX, |statuses| statuses.len());
            (
                rule.field.is_none(),
                width,
                std::cmp::Reverse(*action as u8),
            )
        });
        Rules {
            ranked: rules,
            required: Vec::new(),
        }
    }

    pub fn decide(&self, status: u16, body: &str, is_whole: bool) -> Option<Action> {
        let matches = |rule: &Rule| {
            rule.covers(status)
                && rule
                    .field
                    .as_ref()
                    .is_none_or(|field| field.is_in(body, is_whole))
        };
        self.ranked
            .iter()
            .find(|(rule, _)| matches(rule))
            .map(|(_, action)| *action)
    }

    /// The first required field that a 2xx reply does not have, or has as null.
    pub fn lacking(&self, status: u16, body: &str, is_whole: bool) -> Option<Flaw> {
        let has = |pointer: &Pointer| holds(pointer, body, is_whole, |found| found.get() != "null");
        self.required
            .iter()
            .find(|pointer| self.requires(status) && !has(pointer))
            .cloned()
            .map(Flaw::Lacks)
    }

    pub fn requires(&self, status: u16) -> bool {
        (200..300).contains(&status) && !self.required.is_empty()
    }

    /// Whether the body of a reply with this status can make a difference.
    pub fn read_body(&self, status: u16) -> bool {
        self.fields(status).next().is_some()
    }

    pub fn read_any_body(&self) -> bool {
        self.ranked.iter().any(|(rule, _)| rule.field.is_some())
    }

    /// Whether a rule finds its field in this start of a body.
    pub fn matches_body(&self, status: u16, start: &str) -> bool {
        self.fields(status).any(|field| field.is_in(start, false))
    }

    fn fields(&self, status: u16) -> impl Iterator<Item = &Field> {
        let rules = self
            .ranked
            .iter()
            .filter(move |(rule, _)| rule.covers(status));
        rules.filter_map(|(rule, _)| rule.field.as_ref())
    }
}

/// Whether a value at `pointer` is wanted. Only a body that was cut short may be broken JSON.
fn holds(
    pointer: &Pointer,
    body: &str,
    is_whole: bool,
    is_wanted: impl Fn(&RawValue) -> bool,
) -> bool {
    let mut is_found = false;
    let is_json = pointer.each(body, |found| is_found |= is_wanted(&found));
    is_found && (is_json || !is_whole)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn rules(rules: &[(&str, Action)]) -> Rules {
        Rules::new(
            rules
                .iter()
                .map(|(rule, action)| (rule.parse().unwrap(), *action))
                .collect(),
        )
    }

    #[test]
    fn the_most_specific_rule_decides() {
        let rules = rules(&[
            ("4XX", Action::Retry),
            ("404", Action::Done),
            ("/e/*/code=17", Action::Throttle),
        ]);
        assert_eq!(rules.decide(400, "not json", true), Some(Action::Retry));
        assert_eq!(rules.decide(404, "", true), Some(Action::Done));
        assert_eq!(
            rules.decide(404, r#"{"e":[{"code":1},{"code":"17"}]}"#, true),
            Some(Action::Throttle)
        );
        assert_eq!(
            rules.decide(200, r#"{"e":[{"code":17}]}"#, true),
            Some(Action::Throttle)
        );
        assert_eq!(
            rules.decide(200, r#"{"e":[{"code":170}],"code":17}"#, true),
            None
        );
    }

    #[test]
    fn malformed_rules_are_refused() {
        for text in ["", "40", "9xx", "error/code=17", "400:code=1"] {
            assert_eq!(text.parse::<Rule>(), Err(FORMS), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_field_matches_just_where_the_body_has_its_value(
            steps in prop::collection::vec("[a-c/~é]{1,3}|\\*", 1..4),
            wanted in "[ab]{1,2}",
            found in "[ab]{1,2}",
        ) {
            let nest = |inner, step: &String| match step.as_str() {
                "*" => json!(["other", inner]),
                name => json!({name: inner, "other": wanted}),
            };
            let body = steps.iter().rev().fold(json!(found), nest).to_string();
            let escape = |step: &String| format!("/{}", step.replace('~', "~0").replace('/', "~1"));
            let pointer: String = steps.iter().map(escape).collect();
            let rules = rules(&[(&format!("{pointer}={wanted}"), Action::Dead)]);
            prop_assert_eq!(rules.decide(400, &body, true).is_some(), found == wanted);
        }
    }
}
