//! `--next-page`: where a reply says what comes next.

use std::fmt;
use std::str::FromStr;

use http::HeaderName;

use crate::model::pointer::Pointer;

const FORMS: &str = "write link, /pointer, NAME=/pointer, NAME=header:X-Next, NAME=+1 or \
    NAME=+items; a NAME such as /variables/after is in the body";

#[derive(Clone, Debug)]
pub enum NextPage {
    Link,
    Url(Pointer),
    Cursor { name: String, source: Source },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    Reply(Pointer),
    Header(HeaderName),
    PlusOne,
    PlusItems,
}

impl NextPage {
    pub fn counts(&self) -> bool {
        matches!(
            self,
            NextPage::Cursor {
                source: Source::PlusOne | Source::PlusItems,
                ..
            }
        )
    }
}

impl FromStr for NextPage {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<NextPage, &'static str> {
        let pointer = |text: &str| {
            text.parse()
                .ok()
                .filter(|it: &Pointer| text.starts_with('/') && !it.finds_many())
                .ok_or(FORMS)
        };
        let Some((name, source)) = text.trim().split_once('=') else {
            return if text.trim().eq_ignore_ascii_case("link") {
                Ok(NextPage::Link)
            } else {
                pointer(text.trim()).map(NextPage::Url)
            };
        };
        let source = match source.trim() {
            _ if name.is_empty() => return Err(FORMS),
            "+1" => Source::PlusOne,
            "+items" => Source::PlusItems,
            other => match other.split_once(':') {
                Some((kind, header)) if kind.eq_ignore_ascii_case("header") => {
                    Source::Header(header.trim().parse().map_err(|_| FORMS)?)
                }
                _ => Source::Reply(pointer(other)?),
            },
        };
        Ok(NextPage::Cursor {
            name: name.trim().into(),
            source,
        })
    }
}

impl fmt::Display for NextPage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            NextPage::Link => f.write_str("link"),
            NextPage::Url(pointer) => pointer.fmt(f),
            NextPage::Cursor { name, source } => match source {
                Source::Reply(pointer) => write!(f, "{name}={pointer}"),
                Source::Header(header) => write!(f, "{name}=header:{header}"),
                Source::PlusOne => write!(f, "{name}=+1"),
                Source::PlusItems => write!(f, "{name}=+items"),
            },
        }
    }
}
