//! Jobs whose answer is many pages, or a file.

use anyhow::{Result, ensure};
use clap::value_parser;

use super::idle;
use crate::cli::layers::Typed;
use crate::http::pages::{self, NextPage};
use crate::http::save::{self, Host, Template};
use crate::model::pointer::Pointer;

#[derive(clap::Args)]
#[command(next_help_heading = "Exports")]
pub struct ExportFlags {
    /// Fetch every page, as in link, /next or page=+1; go by `link`, the URL at /pointer, a cursor NAME=/pointer or NAME=header:X-Next, or a count NAME=+1 or NAME=+items
    #[arg(long, value_name = "HOW")]
    next_page: Option<NextPage>,
    /// A page's array of items, or / for the whole reply; a count ends at an empty one, and a sheet has a row for each item
    #[arg(long, value_name = "/POINTER", value_parser = items)]
    pub items: Option<Pointer>,
    /// With --next-page, stop when this field of the reply is false
    #[arg(long, value_name = "/POINTER")]
    more_if: Option<Pointer>,
    /// With --next-page, stop when this field of the reply is true
    #[arg(long, value_name = "/POINTER")]
    last_if: Option<Pointer>,
    /// With --next-page, a job with more pages is dead
    #[arg(long, default_value = "10000", value_name = "N", value_parser = value_parser!(u32).range(1..=100_000_000))]
    max_pages: u32,
    /// Stream each good reply to a file, as in 'files/{id}.pdf'; it may start with s3://, and also takes {batch}, {tenant} and {page}
    #[arg(long, value_name = "PATH", value_parser = template)]
    pub save: Option<Template>,
    /// With --save, follow redirects to this host; it may be *.example.com, and gets no credentials; repeatable
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    download_host: Vec<Host>,
}

pub fn items(text: &str) -> Result<Pointer, &'static str> {
    if text.trim() == "/" { "" } else { text }.parse()
}

/// A shell leaves `~` alone inside the quotes that the braces need.
fn template(text: &str) -> Result<Template, String> {
    let Some(rest) = text.strip_prefix("~/") else {
        return text.parse();
    };
    let home =
        std::env::home_dir().ok_or("there is no home folder for `~`; write the whole path")?;
    home.join(rest).to_string_lossy().parse()
}

impl ExportFlags {
    /// `shows_items` if the output has a use for `--items`.
    pub fn check(&self, shows_items: bool) -> Result<()> {
        let has_pages = self.next_page.is_some();
        ensure!(
            self.items.is_none() || shows_items || has_pages,
            idle("--items", "--next-page")
        );
        if let Some(template) = &self.save {
            ensure!(
                !template.has_page() || has_pages,
                idle("{page} in --save", "--next-page")
            );
            ensure!(
                template.has_page() || !has_pages,
                "each page would be saved over the last\nhint: put {{page}} in --save"
            );
        }
        let counts = self.next_page.as_ref().is_some_and(NextPage::counts);
        ensure!(
            !counts || self.items.is_some(),
            "a --next-page that counts stops at an empty page\nhint: give --items, with the place of a page's array"
        );
        Ok(())
    }

    pub fn pages(&self) -> Option<pages::Settings> {
        Some(pages::Settings {
            next: self.next_page.clone()?,
            items: self.items.clone(),
            more_if: self.more_if.clone(),
            last_if: self.last_if.clone(),
            max_pages: self.max_pages,
        })
    }

    /// Two spellings of one value are the same setting.
    pub fn stated(&self) -> Typed {
        let values = [
            (
                "next-page",
                self.next_page.as_ref().map(NextPage::to_string),
            ),
            ("save", self.save.as_ref().map(Template::to_string)),
        ];
        values
            .into_iter()
            .map(|(flag, value)| (flag.into(), Vec::from_iter(value)))
            .collect()
    }

    pub fn save(&self) -> Option<save::Settings> {
        Some(save::Settings {
            template: self.save.clone()?,
            hosts: self.download_host.clone(),
        })
    }
}
