//! curl's flags for the parts of a body.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;

use anyhow::{Context, Result};
use clap::{ArgMatches, Args, Command, FromArgMatches};

use crate::files::input::BodyTemplate;
use crate::model::text::printable;

const LARGEST_TEMPLATE: u64 = 1 << 20;

#[derive(Args)]
struct DataFlags {
    /// With --url-template, the body as JSON, XML, a form's name={column} or @FILE; as in '{"name": "{name}", "age": "{age:number}"}'; {file:PATH} is that file's text; repeat it for a form's fields
    #[arg(
        short = 'd',
        long,
        alias = "data",
        value_name = "BODY",
        conflicts_with = "row_as_body",
        allow_hyphen_values = true
    )]
    body_template: Vec<String>,
    /// As -d, but a first @ names no file; repeatable
    #[arg(long, value_name = "BODY", allow_hyphen_values = true, conflicts_with_all = ["row_as_body", "data_binary", "part", "upload"])]
    data_raw: Vec<String>,
    /// As -d, for a form's field whose fixed text must be encoded too; repeatable
    #[arg(long, value_name = "NAME=VALUE", conflicts_with = "row_as_body")]
    data_urlencode: Vec<String>,
}

/// The flags, and where each value was typed, since the order of a form's fields can make a list.
pub struct Data {
    flags: DataFlags,
    places: Vec<usize>,
}

impl Data {
    /// The text of each part, in the order typed.
    pub fn parts(&self) -> Result<Vec<String>> {
        let text = |part: &String| {
            let text = part.strip_prefix('@').map_or(Ok(part.clone()), read_text);
            text.map_err(anyhow::Error::msg).context("--body-template")
        };
        let encoded = |field: &String| {
            let field = BodyTemplate::encoded_field(field);
            field
                .map_err(anyhow::Error::msg)
                .context("--data-urlencode")
        };
        let parts = (self.flags.body_template.iter().map(text))
            .chain(self.flags.data_raw.iter().cloned().map(Ok))
            .chain(self.flags.data_urlencode.iter().map(encoded));
        let by_place: BTreeMap<_, _> = self.places.iter().zip(parts).collect();
        by_place.into_values().collect()
    }
}

impl FromArgMatches for Data {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Data, clap::Error> {
        let places = ["body_template", "data_raw", "data_urlencode"]
            .into_iter()
            .filter_map(|id| matches.indices_of(id));
        Ok(Data {
            flags: DataFlags::from_arg_matches(matches)?,
            places: places.flatten().collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Data::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for Data {
    fn augment_args(command: Command) -> Command {
        DataFlags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        DataFlags::augment_args_for_update(command)
    }
}

pub fn read_text(path: &str) -> Result<String, String> {
    let mut text = String::new();
    let read =
        File::open(path).and_then(|file| file.take(LARGEST_TEMPLATE + 1).read_to_string(&mut text));
    let path = printable(path);
    match read.map_err(|error| format!("cannot read `{path}`: {error}"))? as u64 {
        ..=LARGEST_TEMPLATE => Ok(text.trim_start_matches('\u{feff}').into()),
        _ => Err(format!("`{path}` is over 1 MiB")),
    }
}
