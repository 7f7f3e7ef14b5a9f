//! `--save`: the name of each job's file.

use std::fmt::{self, Write};
use std::path::Path;
use std::str::FromStr;

use sha2::{Digest, Sha256};

use crate::model::text::excerpt;

/// What the values in one name may take between them. File systems allow 255 bytes.
const ROOM: usize = 200;
const HASH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Field {
    Id,
    Batch,
    Tenant,
    Page,
}

/// What a file's extension promises.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Zipped,
    WebPage,
    /// A document or a picture, which JSON is not.
    Binary,
    Other,
}

/// What a job fills a template with.
#[derive(Clone, Copy)]
pub struct Values<'a> {
    pub id: &'a str,
    pub batch: Option<&'a str>,
    pub tenant: Option<&'a str>,
    pub page: u32,
}

#[derive(Clone, Debug)]
pub struct Template {
    text: String,
    /// Empty, or ending in a slash. Every file lands under it.
    pub folder: String,
    start: String,
    /// Each with the text that follows it.
    fields: Vec<(Field, String)>,
}

impl FromStr for Template {
    type Err = String;

    fn from_str(text: &str) -> Result<Template, String> {
        let mut pieces = text.split('{');
        let before = pieces.next().unwrap_or_default();
        let (folder, start) = before.split_at(before.rfind('/').map_or(0, |slash| slash + 1));
        let field = |piece: &str| {
            let (name, after) = piece.split_once('}').ok_or("a `{` is never closed")?;
            let field = match name {
                "id" => Field::Id,
                "batch" => Field::Batch,
                "tenant" => Field::Tenant,
                "page" => Field::Page,
                _ => {
                    return Err(format!(
                        "it takes {{id}}, {{batch}}, {{tenant}} and {{page}}, and not {{{}}}",
                        excerpt(name, 40)
                    ));
                }
            };
            Ok((field, after.to_owned()))
        };
        let fields = pieces.map(field).collect::<Result<Vec<_>, _>>()?;
        let template = Template {
            text: text.into(),
            folder: folder.into(),
            start: start.into(),
            fields,
        };
        template.check().map(|()| template).map_err(String::from)
    }
}

impl Template {
    fn check(&self) -> Result<(), &'static str> {
        let separates = |text: &str| {
            text.starts_with(['/', '-', '_', '.', ' ', '+', '=', ',', '@'])
                && !text.ends_with(|c: char| c.is_ascii_digit())
        };
        let between = &self.fields[..self.fields.len().saturating_sub(1)];
        match () {
            () if !self.has(Field::Id) => {
                Err("write a name with {id} in it, as in 'files/{id}.pdf'")
            }
            () if self.text.ends_with('/') => {
                Err("it ends in a slash; write a file's name, as in 'files/{id}.pdf'")
            }
            () if self.fields.iter().any(|(_, after)| after.contains("/../")) => {
                Err("`..` cannot follow a value")
            }
            () if !between.iter().all(|(_, after)| separates(after)) => Err(
                "two jobs could share a file; put a /, - or _ between the values, as in {id}-{page}",
            ),
            () => Ok(()),
        }
    }

    fn has(&self, wanted: Field) -> bool {
        self.fields.iter().any(|(field, _)| *field == wanted)
    }

    pub fn has_page(&self) -> bool {
        self.has(Field::Page)
    }

    pub fn kind(&self, values: Values) -> Kind {
        let name = self.name(values).unwrap_or_default().to_ascii_lowercase();
        match Path::new(&name).extension().and_then(|it| it.to_str()) {
            Some("gz" | "tgz" | "svgz") => Kind::Zipped,
            Some("html" | "htm" | "xhtml") => Kind::WebPage,
            Some(
                "pdf" | "zip" | "docx" | "xlsx" | "pptx" | "png" | "jpg" | "jpeg" | "gif" | "webp"
                | "mp3" | "mp4" | "wav",
            ) => Kind::Binary,
            _ => Kind::Other,
        }
    }

    /// The file's path under `folder`.
    pub fn name(&self, values: Values) -> Result<String, &'static str> {
        if values.tenant.is_some() && !self.has(Field::Tenant) {
            return Err("it has a tenant, so --save needs {tenant} to keep tenants' files apart");
        }
        let free_text = |fields: &[(Field, String)]| {
            fields
                .iter()
                .filter(|(field, _)| *field != Field::Page)
                .count()
        };
        let longest = (ROOM / free_text(&self.fields)).max(HASH + 1);
        let mut name = self.start.clone();
        for (index, (field, after)) in self.fields.iter().enumerate() {
            let value = match field {
                Field::Id => values.id,
                Field::Batch => values
                    .batch
                    .ok_or("it has no batch, and --save has {batch}")?,
                Field::Tenant => values
                    .tenant
                    .ok_or("it has no tenant, and --save has {tenant}")?,
                Field::Page => &values.page.to_string(),
            };
            // Where more free text follows, the value must not hold the character that ends it.
            let end = after
                .bytes()
                .next()
                .filter(|_| free_text(&self.fields[index + 1..]) > 0 && !after.contains('/'));
            name.extend([&escaped(value, end, longest), after.as_str()]);
        }
        Ok(name)
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// No two values give the same text, and none holds a slash or starts with a dot.
fn escaped(value: &str, end: Option<u8>, longest: usize) -> String {
    let mut text = String::new();
    for (index, byte) in value.bytes().enumerate() {
        let is_plain =
            byte.is_ascii_alphanumeric() || b"_-@".contains(&byte) || (byte == b'.' && index > 0);
        if is_plain && Some(byte) != end {
            text.push(byte.into());
        } else {
            _ = write!(text, "%{byte:02X}");
        }
    }
    if text.len() > longest || text.is_empty() {
        text.truncate(longest - HASH - 1);
        text.extend(["~", &hex(&Sha256::digest(value))[..HASH]]);
    }
    text
}

/// For a file whose `name` is taken. It keeps its extension.
pub fn spare(name: &str, luck: u64) -> String {
    let extension = Path::new(name).extension().map_or(0, |it| it.len() + 1);
    let (stem, extension) = name.split_at(name.len() - extension);
    format!("{stem}~{:012x}{extension}", luck >> 16)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn no_two_jobs_share_a_file_and_none_leaves_its_folder() {
        let mut random = fastrand::Rng::with_seed(1);
        let long = "x".repeat(300);
        let parts = [
            "a", "-", "_", ".", "..", "/", "\\", "%", "%2F", "~", "1", "é", "\0", &long,
        ];
        let mut text = || {
            (0..random.usize(..4))
                .map(|_| random.choice(parts).unwrap())
                .collect::<String>()
        };
        for (template, slashes) in [
            ("{tenant}-{id}-{page}", 0),
            ("{tenant}.d/{id}_{page}.pdf", 1),
            ("{page}-{id}.{tenant}", 0),
        ] {
            let template: Template = format!("out/{template}").parse().unwrap();
            let mut owners = HashMap::new();
            for round in 0..20_000 {
                let job = (text(), text(), round % 12 + 1);
                let name = template
                    .name(Values {
                        id: &job.0,
                        batch: None,
                        tenant: Some(&job.1),
                        page: job.2,
                    })
                    .unwrap();
                assert_eq!(name.matches('/').count(), slashes);
                assert!(
                    name.split('/')
                        .all(|part| !part.starts_with('.') && part.len() < 255),
                    "{name}"
                );
                assert_eq!(owners.entry(name).or_insert(job.clone()), &job);
            }
        }
    }

    #[test]
    fn an_ordinary_id_is_its_files_name() {
        let template: Template = "s3://b/in/inv-{id}-{page}.pdf".parse().unwrap();
        let values = Values {
            id: "INV-7.a_b",
            batch: None,
            tenant: None,
            page: 2,
        };
        assert_eq!(template.folder, "s3://b/in/");
        assert_eq!(template.name(values), Ok("inv-INV-7.a_b-2.pdf".into()));
        for unfit in [
            "out/a.pdf",
            "{id}{page}",
            "{id}/",
            "{id}/../x",
            "{name}-{id}",
        ] {
            assert!(unfit.parse::<Template>().is_err(), "{unfit}");
        }
    }
}
