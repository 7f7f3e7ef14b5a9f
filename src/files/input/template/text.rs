//! Text with `{column}` in place of each value.

use std::str::FromStr;

use crate::files::input::columns::Cells;
use crate::files::input::lines::{LONGEST, TOO_LONG};
use crate::model::job::header;

const FORM: &str =
    "write each column's name in one pair of braces, as in {id}, and a brace itself as two";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    /// All that stood between the braces.
    Column(String),
}

#[derive(Clone, Debug)]
pub struct Text(pub Vec<Piece>);

impl FromStr for Text {
    type Err = &'static str;

    fn from_str(mut rest: &str) -> Result<Text, &'static str> {
        let mut pieces = Vec::new();
        let push_text = |pieces: &mut Vec<Piece>, text: &str| {
            if !text.is_empty() {
                pieces.push(Piece::Text(text.replace("}}", "}")));
            }
        };
        while let Some((before, after)) = rest.split_once('{') {
            push_text(&mut pieces, before);
            if let Some(after) = after.strip_prefix('{') {
                push_text(&mut pieces, "{");
                rest = after;
                continue;
            }
            let (name, after) = after.split_once('}').ok_or(FORM)?;
            if name.trim().is_empty() || name.contains('{') {
                return Err(FORM);
            }
            pieces.push(Piece::Column(name.trim().into()));
            rest = after;
        }
        push_text(&mut pieces, rest);
        Ok(Text(pieces))
    }
}

impl Text {
    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|piece| match piece {
            Piece::Column(name) => Some(name.as_str()),
            Piece::Text(_) => None,
        })
    }

    /// Each name that was written as `{{name}}`, less any type.
    pub fn braced(&self) -> impl Iterator<Item = &str> {
        self.0.windows(2).filter_map(|pair| match pair {
            [Piece::Text(brace), Piece::Text(rest)] if brace == "{" => {
                Some(rest.split_once('}')?.0.split([':', '?']).next()?.trim())
            }
            _ => None,
        })
    }

    pub fn fill(&self, cells: &Cells) -> Result<String, String> {
        self.fill_with(cells, |cell| cell)
    }

    pub fn fill_with(
        &self,
        cells: &Cells,
        escape: impl Fn(String) -> String,
    ) -> Result<String, String> {
        let mut filled = String::new();
        for piece in &self.0 {
            match piece {
                Piece::Text(text) => filled += text,
                Piece::Column(name) => filled += &escape(cells.text(name)?),
            }
            if filled.len() > LONGEST {
                return Err(TOO_LONG.into());
            }
        }
        Ok(filled)
    }
}

/// `--header-template`.
#[derive(Clone, Debug)]
pub struct HeaderTemplate {
    pub name: String,
    pub value: Text,
}

impl FromStr for HeaderTemplate {
    type Err = String;

    fn from_str(line: &str) -> Result<HeaderTemplate, String> {
        let (name, value) = line
            .split_once(':')
            .ok_or("it has no colon; write 'Name: {column}'")?;
        Ok(HeaderTemplate {
            name: header(name, "")?.name.to_string(),
            value: value.trim().parse()?,
        })
    }
}

/// Each `{name}` and `${NAME}` in text that is sent as it stands.
pub fn placeholders(text: &str) -> impl Iterator<Item = &str> {
    text.match_indices('{').filter_map(|(start, _)| {
        let inside = &text[start + 1..];
        let length =
            inside.find(|c: char| !c.is_alphanumeric() && !matches!(c, '_' | '-' | ' '))?;
        let is_name = inside.starts_with(|c: char| c.is_alphabetic() || c == '_')
            && inside[length..].starts_with('}');
        is_name
            .then(|| &text[start - usize::from(text[..start].ends_with('$'))..start + length + 2])
    })
}
