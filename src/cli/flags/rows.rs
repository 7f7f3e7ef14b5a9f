//! How a row, from a file or a queue, becomes a job.

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::data::{Data, read_text};
use super::{AllowFlag, as_typed};
use crate::files::input::{
    Body, BodyTemplate, HeaderTemplate, Recipe, Shape, Terms, UploadTemplate, UrlTemplate,
};
use crate::model::allow::Allowed;
use crate::model::envelope::Envelope;
use crate::model::job::Job;
use crate::model::order::Order;

#[derive(clap::Args)]
#[command(next_help_heading = "Rows")]
pub struct RowFlags {
    /// Make a request of each row, as in '/users/{id}?name={name}'; a whole URL needs no --base-url
    #[arg(long, alias = "url", value_name = "URL")]
    url_template: Option<UrlTemplate>,
    /// The method for --url-template [default: GET, or POST with a body]
    #[arg(short = 'X', long, alias = "request")]
    method: Option<String>,
    /// With --url-template, send each row as the JSON body
    #[arg(long)]
    row_as_body: bool,
    #[command(flatten)]
    data: Data,
    /// As -d, but the file of '@{path}' is sent as it stands
    #[arg(long, value_name = "BODY", conflicts_with_all = ["row_as_body", "body_template", "data_urlencode", "part", "upload"])]
    data_binary: Option<String>,
    /// With --url-template, a part of a multipart body, as in 'name={column}' or 'file=@{path};type=image/png'; repeatable
    #[arg(short = 'F', long, value_name = "PART", conflicts_with_all = ["row_as_body", "body_template", "data_urlencode"])]
    part: Vec<String>,
    /// With --url-template, the file that is the body, as in '{path}'; the method is then PUT
    #[arg(short = 'T', long, alias = "upload-file", value_name = "PATH", conflicts_with_all = ["row_as_body", "body_template", "data_urlencode", "part"])]
    upload: Option<String>,
    /// With --url-template, a header from the row; it is stored with the job; repeatable
    #[arg(long, value_name = "'NAME: {COLUMN}'")]
    header_template: Vec<String>,
    /// The column that holds each job's id; your own code then gets each row as JSON
    #[arg(long, value_name = "COLUMN")]
    id_column: Option<String>,
    /// The column that holds each job's cost, for --cost-quota
    #[arg(long, value_name = "COLUMN")]
    cost_column: Option<String>,
    /// The column that holds each job's tenant
    #[arg(long, value_name = "COLUMN")]
    tenant_column: Option<String>,
    /// How PUTs, PATCHes and DELETEs of one URL go: one at a time and in order, only the `latest`, or in `any` order [default: strict]
    #[arg(
        long,
        value_name = "HOW",
        ignore_case = true,
        help_heading = "Requests"
    )]
    order: Option<Order>,
    #[command(flatten)]
    allow: AllowFlag,
}

impl RowFlags {
    pub fn allowed(&self) -> Allowed {
        self.allow.allowed()
    }

    pub fn terms(&self, envelope: Option<Envelope>) -> Terms {
        Terms {
            allowed: self.allowed(),
            takes_envelopes: envelope == Some(Envelope::None),
            ..Terms::default()
        }
    }

    /// `is_opaque` if the jobs are messages for the user's own code.
    pub fn shape(&self, is_opaque: bool) -> Result<Shape> {
        let has_url = self.url_template.is_some();
        ensure!(
            !(is_opaque && has_url),
            "--url-template makes requests, and your own code makes its own\n\
             hint: leave it out; with --id-column, your code gets each row as JSON"
        );
        let has_rows = has_url || self.columns().iter().any(|(_, column)| column.is_some());
        if !has_rows {
            return Ok(if is_opaque { Shape::Opaque } else { Shape::Job });
        }
        let job = Job {
            method: self
                .method
                .clone()
                .or(self.posted_file().map(|_| "POST".into())),
            ..Job::default()
        };
        job.method().map_err(|cause| anyhow!("--method: {cause}"))?;
        Ok(Shape::Row(Box::new(Recipe {
            url: self.url_template.clone(),
            method: job.method,
            body: self.body()?,
            headers: self.header_templates().context("--header-template")?,
            id_column: self.id_column.clone(),
            cost_column: self.cost_column.clone(),
            tenant_column: self.tenant_column.clone(),
        })))
    }

    fn body(&self) -> Result<Body> {
        let upload = |template: Result<UploadTemplate, String>| {
            template.map(Body::Upload).map_err(anyhow::Error::msg)
        };
        if let Some(path) = &self.upload {
            return upload(UploadTemplate::of_put_file(path)).context("--upload");
        }
        if let Some(path) = self.posted_file() {
            return upload(UploadTemplate::of_file(path)).context("--data-binary");
        }
        if !self.part.is_empty() {
            return upload(UploadTemplate::of_parts(&self.part, &read_text)).context("--part");
        }
        let mut parts = self.data.parts()?;
        parts.extend(self.data_binary.clone());
        match &parts[..] {
            [] if self.row_as_body => Ok(Body::WholeRow),
            [] => Ok(Body::None),
            // As in curl, several parts are joined with `&`.
            parts => BodyTemplate::parse(&parts.join("&"), &read_text)
                .map(Body::Template)
                .map_err(anyhow::Error::msg)
                .context("--body-template"),
        }
    }

    fn posted_file(&self) -> Option<&str> {
        self.data_binary.as_deref()?.strip_prefix('@')
    }

    /// The flag that makes the body of files, if one does.
    pub fn upload_flag(&self) -> Option<&'static str> {
        let part = (!self.part.is_empty()).then_some("--part");
        let posted = self.posted_file().map(|_| "--data-binary with @");
        self.upload.as_ref().map(|_| "--upload").or(part).or(posted)
    }

    /// For the commands whose jobs are sent from another machine.
    pub fn check_has_no_upload(&self) -> Result<()> {
        self.upload_flag().map_or(Ok(()), |flag| {
        bail!("{flag} is only for `run`, since a worker does not have your files\nhint: use `drainer run`, or send each file's URL")
    })
    }

    /// As given, or as follows from the other flags.
    pub fn order(&self, is_opaque: bool, is_bulk: bool) -> Result<Option<Order>> {
        ensure!(
            !is_opaque || self.order.is_none(),
            "--order is for requests, and your own code makes its own\nhint: leave it out"
        );
        ensure!(
            !is_bulk || self.order.is_none_or(|order| order == Order::Any),
            "with --bulk one URL takes many records, so they go in any order\nhint: leave out --order"
        );
        let has_one_url = self
            .url_template
            .as_ref()
            .is_some_and(|url| url.columns().next().is_none());
        Ok(self
            .order
            .or((is_bulk || has_one_url).then_some(Order::Any)))
    }

    /// As it would be typed again.
    pub fn order_flag(order: Option<Order>) -> String {
        as_typed([("--order", &order.map(|it| format!("{it:?}").to_lowercase()))])
    }

    fn header_templates(&self) -> Result<Vec<HeaderTemplate>> {
        let mut headers: Vec<HeaderTemplate> = Vec::new();
        for line in &self.header_template {
            let header: HeaderTemplate = line.parse().map_err(anyhow::Error::msg)?;
            ensure!(
                headers.iter().all(|other| other.name != header.name),
                "`{}` is given twice\nhint: join the values with a comma",
                header.name
            );
            headers.push(header);
        }
        Ok(headers)
    }

    /// As they would be typed again.
    pub fn column_flags(&self) -> String {
        as_typed(self.columns())
    }

    fn columns(&self) -> [(&'static str, &Option<String>); 3] {
        [
            ("--id-column", &self.id_column),
            ("--cost-column", &self.cost_column),
            ("--tenant-column", &self.tenant_column),
        ]
    }
}
