//! A place in a JSON text, found without building the whole value in memory.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use serde::de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::json;
use super::text::printable;

/// A JSON pointer (RFC 6901). In an array, `*` is every element and `-1` the last.
/// A string on the way is read as the JSON that it holds, as a language model writes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pointer(Vec<String>);

/// A value, which is a copy only if it was inside a string.
pub type Found<'a> = Cow<'a, RawValue>;

impl FromStr for Pointer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Pointer, &'static str> {
        let mut steps = text.trim().split('/');
        if steps.next() != Some("") {
            return Err("a place in the reply starts with a slash, as in /data/id");
        }
        Ok(Pointer(
            steps
                .map(|step| step.replace("~1", "/").replace("~0", "~"))
                .collect(),
        ))
    }
}

impl Pointer {
    /// Calls `found` with each value at this place, up to where `json` stops being JSON.
    /// Returns whether it was JSON to its end.
    pub fn each<'a>(&self, json: &'a str, mut found: impl FnMut(Found<'a>)) -> bool {
        walk(json, &self.0, &mut found)
    }

    /// The elements of the array at this place.
    pub fn elements(&self) -> Pointer {
        Pointer([&self.0[..], &["*".into()]].concat())
    }

    /// `json` with `value` at this place, and any objects that are missing on the way.
    pub fn replaced(&self, json: &str, value: &str) -> Option<String> {
        replaced(json, &self.0, value)
    }

    pub fn finds_many(&self) -> bool {
        self.0.iter().any(|step| step == "*")
    }

    pub fn first<'a>(&self, json: &'a str) -> Option<Found<'a>> {
        let mut first = None;
        self.each(json, |value| _ = first.get_or_insert(value));
        first
    }
}

/// One JSON text, whose objects and arrays are each parsed once however many pointers lead through them.
pub struct Outline<'a> {
    json: &'a str,
    /// By where each starts.
    insides: HashMap<*const u8, HashMap<String, &'a RawValue>>,
}

impl<'a> Outline<'a> {
    pub fn of(json: &'a str) -> Outline<'a> {
        Outline {
            json,
            insides: HashMap::new(),
        }
    }

    /// The innermost value on the way that needs no search, and the rest of the way from there.
    pub fn narrow(&mut self, pointer: &Pointer) -> (&'a str, Pointer) {
        let (mut json, mut steps) = (self.json, &pointer.0[..]);
        while let [step, rest @ ..] = steps
            && step != "*"
        {
            let inside = self
                .insides
                .entry(json.as_ptr())
                .or_insert_with(|| inside(json));
            match inside.get(step) {
                Some(value) => (json, steps) = (value.get(), rest),
                None if json.starts_with('{') && !inside.is_empty() => {
                    return ("null", pointer.clone());
                }
                None => break,
            }
        }
        (json, Pointer(steps.into()))
    }
}

/// Of two members with one name, the first stands.
fn inside(json: &str) -> HashMap<String, &RawValue> {
    let numbered = |(index, value): (usize, _)| (index.to_string(), value);
    let elements = json::elements(json)
        .unwrap_or_default()
        .into_iter()
        .enumerate()
        .map(numbered);
    json::members(json)
        .unwrap_or_default()
        .into_iter()
        .rev()
        .chain(elements)
        .collect()
}

fn walk<'a>(json: &'a str, steps: &[String], found: &mut dyn FnMut(Found<'a>)) -> bool {
    let mut reader = serde_json::Deserializer::from_str(json);
    Walk { steps, found }
        .deserialize(&mut reader)
        .and_then(|()| reader.end())
        .is_ok()
}

struct Walk<'w, 'de> {
    steps: &'w [String],
    found: &'w mut dyn FnMut(Found<'de>),
}

impl<'de> Walk<'_, 'de> {
    fn inward(&mut self) -> Walk<'_, 'de> {
        Walk {
            steps: &self.steps[1..],
            found: self.found,
        }
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_, 'de> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, reader: D) -> Result<(), D::Error> {
        if self.steps.is_empty() {
            return Deserialize::deserialize(reader)
                .map(Cow::Borrowed)
                .map(self.found);
        }
        reader.deserialize_any(self)
    }
}

/// A scalar has nothing inside it.
macro_rules! pass_over {
    ($($visit:ident: $scalar:ty),*) => {
        $(fn $visit<E>(self, _: $scalar) -> Result<(), E> { Ok(()) })*
    };
}

impl<'de> Visitor<'de> for Walk<'_, 'de> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    pass_over!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);

    fn visit_str<E>(self, text: &str) -> Result<(), E> {
        if let Some(json) = json_in(text) {
            walk(json, self.steps, &mut |value| {
                (self.found)(Cow::Owned(value.into_owned()))
            });
        }
        Ok(())
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<(), A::Error> {
        while let Some(json::Lossy(name)) = members.next_key()? {
            if name == self.steps[0] {
                members.next_value_seed(self.inward())?;
            } else {
                members.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut elements: A) -> Result<(), A::Error> {
        let step = self.steps[0].as_str();
        let wanted = step.parse::<usize>().ok();
        let mut last = None;
        for index in 0.. {
            let element = if step == "*" || wanted == Some(index) {
                elements.next_element_seed(self.inward())?
            } else {
                elements
                    .next_element::<&RawValue>()?
                    .map(|element| last = Some(element))
            };
            if element.is_none() {
                break;
            }
        }
        if let Some(last) = last.filter(|_| step == "-1") {
            walk(last.get(), &self.steps[1..], self.found);
        }
        Ok(())
    }
}

/// The last top-level object or array in `text`, after any `<think>` block. A block or bracket that never closes gives nothing.
fn json_in(text: &str) -> Option<&str> {
    let is_json = |text: &&str| {
        text.starts_with(['{', '[']) && serde_json::from_str::<IgnoredAny>(text).is_ok()
    };
    if is_json(&text.trim()) {
        return Some(text.trim());
    }
    let mut rest = text
        .rsplit("</think>")
        .next()
        .filter(|answer| !answer.contains("<think>"))?;
    let mut last = None;
    while let Some(start) = rest.find(['{', '[']) {
        let (bracketed, after) = rest[start..].split_at(bracketed_length(&rest[start..])?);
        last = Some(bracketed).filter(is_json).or(last);
        rest = after;
    }
    last
}

/// Up to the bracket that closes the first.
fn bracketed_length(text: &str) -> Option<usize> {
    let mut depth = 0;
    let mut in_string = false;
    let mut is_escaped = false;
    for (index, byte) in text.bytes().enumerate() {
        in_string ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        match byte {
            _ if in_string => {}
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth == 1 => return Some(index + 1),
            b'}' | b']' => depth -= 1,
            _ => {}
        }
    }
    None
}

fn replaced(json: &str, steps: &[String], value: &str) -> Option<String> {
    let Some((step, rest)) = steps.split_first() else {
        return Some(value.into());
    };
    if let Ok(text) = serde_json::from_str::<String>(json) {
        return Some(json::string(&replaced(json_in(&text)?, steps, value)?));
    }
    if let (Ok(index), Ok(elements)) = (step.parse::<usize>(), json::elements(json)) {
        let mut elements: Vec<String> = elements
            .iter()
            .map(|element| element.get().into())
            .collect();
        elements[index] = replaced(elements.get(index)?, rest, value)?;
        return Some(format!("[{}]", elements.join(",")));
    }
    let members = json::members(if json == "null" { "{}" } else { json }).ok()?;
    let mut members: Vec<(String, String)> = members
        .into_iter()
        .map(|(name, old)| (name, old.get().into()))
        .collect();
    match members.iter_mut().find(|(name, _)| name == step) {
        Some((_, old)) => *old = replaced(old, rest, value)?,
        None => members.push((step.clone(), replaced("null", rest, value)?)),
    }
    Some(json::object(members))
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = |step: &String| {
            write!(
                f,
                "/{}",
                printable(&step.replace('~', "~0").replace('/', "~1"))
            )
        };
        self.0.iter().try_for_each(step)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_come_as_they_were_typed_up_to_a_cut() {
        let json = r#"{"a/b": [{"n": 1.10}, 7, {"n": "x"}], "z": null}"#;
        for (pointer, json, values, is_whole) in [
            ("/a~1b/*/n", json, vec!["1.10", r#""x""#], true),
            ("/a~1b/1", json, vec!["7"], true),
            ("/a~1b/-1/n", json, vec![r#""x""#], true),
            ("/z/deeper", json, vec![], true),
            ("", "[1]", vec!["[1]"], true),
            ("/a~1b/*/n", &json[..27], vec!["1.10"], false),
        ] {
            let mut found = Vec::new();
            let whole = pointer
                .parse::<Pointer>()
                .unwrap()
                .each(json, |value| found.push(value));
            let found = Vec::from_iter(found.iter().map(|value| value.get()));
            assert_eq!((found, whole), (values, is_whole), "{pointer}");
        }
    }

    #[test]
    fn it_goes_on_into_a_string_that_holds_whole_json() {
        let label = |content: &str| {
            let reply = json::object([("content", json::string(content))]);
            let pointer: Pointer = "/content/label".parse().unwrap();
            pointer.first(&reply).map(|found| found.get().to_owned())
        };
        for content in [
            r#" {"label": 7} "#,
            r#"{"label": 6} No: {"label": 7, "why": "}"} [so]"#,
            r#"{"label": 7, "text": "<think>"}"#,
            "```json\n{\"label\": 7}\n```",
            "Here:\n```\n{\"label\": 7, \"why\": \"```\"}\n```\nBye",
        ] {
            assert_eq!(label(content).as_deref(), Some("7"), "{content}");
        }
        for content in [
            "I cannot help.",
            r#"{"label": 7, "wh"#,
            "{\"label\": 7} or {\"label\": 8",
            "<think>{\"label\": 7}",
            "{oops: {\"label\": 7}}",
        ] {
            assert_eq!(label(content), None, "{content}");
        }
        let after: Pointer = "/variables/after".parse().unwrap();
        assert_eq!(
            after.replaced(r#"{"variables":"{}"}"#, "1").unwrap(),
            r#"{"variables":"{\"after\":1}"}"#
        );
    }
}
