//! `--url-template`: a URL with `{column}` in place of each value.

use std::str::FromStr;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::text::{Piece, Text};
use crate::files::input::columns::Cells;
use crate::model::allow::{Allowed, Doubt};
use crate::model::json;

/// All but RFC 3986's unreserved characters.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// Stands for a parameter that is left out. No filled URL has it.
const LEFT_OUT: char = '\0';

/// In `{+column}`, as in RFC 6570, the value is already a URL or a part of one.
/// An empty `{column?}` leaves its parameter out of the query.
#[derive(Clone, Debug)]
pub struct UrlTemplate(Text);

impl FromStr for UrlTemplate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<UrlTemplate, &'static str> {
        let is_sound = |piece: &Piece| match piece {
            Piece::Text(text) => !text.contains(['{', '}']),
            Piece::Column(placeholder) => !column(placeholder).is_empty(),
        };
        let text = text
            .trim()
            .parse::<Text>()
            .ok()
            .filter(|text| text.0.iter().all(is_sound));
        text.map(UrlTemplate)
            .ok_or("write each column's name in one pair of braces, such as /users/{id}")
    }
}

fn column(placeholder: &str) -> &str {
    placeholder
        .trim_start_matches('+')
        .trim_end_matches('?')
        .trim()
}

impl UrlTemplate {
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.0.columns().map(column)
    }

    pub fn fill(&self, cells: &Cells, allowed: &Allowed) -> Result<String, String> {
        let mut url = String::new();
        let mut is_in_query = false;
        for piece in &self.0.0 {
            let placeholder = match piece {
                Piece::Text(text) => {
                    url += text;
                    is_in_query |= text.contains('?');
                    continue;
                }
                Piece::Column(placeholder) => placeholder,
            };
            let column = column(placeholder);
            let is_optional = is_in_query && placeholder.ends_with('?');
            let value = match is_optional {
                true if !cells.has(column) => String::new(),
                true => cells.text(column)?,
                false => json::scalar(&cells.get(column)?)
                    .ok_or_else(|| format!("`{column}` must be text or a number"))?,
            };
            match value.trim() {
                // No escaping keeps these in a path from naming another resource: `/users/` is all users.
                "" | "." | ".." if !is_in_query => {
                    return Err(format!(
                        "`{column}` is empty or only dots, so the URL would name something else; fill it in"
                    ));
                }
                "" if is_optional => url.push(LEFT_OUT),
                "" => allowed.check(Doubt::Cells, || {
                    format!(
                        "`{column}` is empty, and an empty filter can match everything; fill it \
       in, or write {{{column}?}} to leave the parameter out"
                    )
                })?,
                value if placeholder.starts_with('+') => {
                    url.extend(value.split(LEFT_OUT));
                    is_in_query |= value.contains('?');
                }
                _ => url.extend(utf8_percent_encode(&value, ESCAPED)),
            }
        }
        Ok(without_left_out(url))
    }
}

fn without_left_out(url: String) -> String {
    let Some((path, query)) = url.split_once('?').filter(|_| url.contains(LEFT_OUT)) else {
        return url;
    };
    let kept: Vec<_> = query
        .split('&')
        .filter(|pair| !pair.contains(LEFT_OUT))
        .collect();
    if kept.is_empty() {
        path.into()
    } else {
        format!("{path}?{}", kept.join("&"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn fill(template: &str, row: &str) -> Result<String, String> {
        template
            .parse::<UrlTemplate>()?
            .fill(&Cells::of(row)?, &Allowed::default())
    }

    #[test]
    fn values_are_escaped_and_stay_as_typed() {
        let row = r#"{"ID": "007", "n": 1.10, "q": "a b&c/愛", "path": "/x/y?z=1"}"#;
        assert_eq!(
            fill("/u/{id}/{n}?q={q}", row).unwrap(),
            "/u/007/1.10?q=a%20b%26c%2F%E6%84%9B"
        );
        assert_eq!(fill("{+path}", row).unwrap(), "/x/y?z=1");
    }

    #[test]
    fn each_flaw_is_named() {
        for (template, row, cause) in [
            ("/{id", "{}", "braces"),
            ("/id}", "{}", "braces"),
            ("/{}", "{}", "braces"),
            ("/{id}", r#"{"name":1}"#, "no column `id`"),
            ("/{id}", r#"{"Id":1,"ID":2}"#, "more than one"),
            ("/{id}", r#"{"id":null}"#, "text or a number"),
            ("/{id}", r#"{"id":".."}"#, "only dots"),
        ] {
            assert!(
                fill(template, row).unwrap_err().contains(cause),
                "{template} {row}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::model::seeded())]

        #[test]
        fn a_value_stays_in_its_place(value in r"[./%2e?#&=\\ a\t]{0,8}|\PC{0,8}") {
            let Ok(url) = fill("http://h/u/{v}/x?q={v}", &json!({"v": value}).to_string()) else { return Ok(()) };
            let url = url::Url::parse(&url).unwrap();
            let decoded = |part| percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned();
            prop_assert_eq!(url.path_segments().unwrap().map(decoded).collect::<Vec<_>>(), ["u", &value, "x"]);
            prop_assert_eq!(url.query_pairs().collect::<Vec<_>>(), [("q".into(), value.into())]);
        }

        #[test]
        fn a_template_that_parses_leaves_no_brace(text in r"[{}+a/ ]{0,10}") {
            if let Ok(url) = fill(&text, r#"{"a":"1"}"#) {
                prop_assert!(!url.contains(['{', '}']), "{}", url);
            }
        }
    }
}
