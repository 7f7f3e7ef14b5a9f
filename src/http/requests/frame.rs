//! `--bulk-body`: what a bulk request has around its jobs' bodies.

use serde_json::value::RawValue;

use crate::model::json;
use crate::model::tenant::Tenant;

const JOBS: &str = r#""{jobs}""#;
const TENANT: &str = "{tenant}";
const FORM: &str =
    r#"write `lines`, or JSON that has "{jobs}" once, as a value, as in {"records": "{jobs}"}"#;

#[derive(Clone)]
pub enum Frame {
    /// The JSON before and after the array of the bodies.
    Json(Vec<Part>, Vec<Part>),
    Lines,
}

#[derive(Clone)]
pub enum Part {
    Text(String),
    Tenant,
}

impl Default for Frame {
    fn default() -> Frame {
        Frame::Json(Vec::new(), Vec::new())
    }
}

impl Frame {
    /// `include` reads the text of a `{file:PATH}`.
    pub fn parse(
        text: &str,
        include: impl Fn(&str) -> Result<String, String>,
    ) -> Result<Frame, String> {
        if text.trim().eq_ignore_ascii_case("lines") {
            return Ok(Frame::Lines);
        }
        let [before, after] = text.split(JOBS).collect::<Vec<_>>()[..] else {
            return Err(FORM.into());
        };
        if before.ends_with('\\')
            || serde_json::from_str::<&RawValue>(&format!("{before}[{{}}]{after}")).is_err()
        {
            return Err(FORM.into());
        }
        Ok(Frame::Json(
            parts(before, &include)?,
            parts(after, &include)?,
        ))
    }

    /// The body of a job that sends these.
    pub fn around(
        &self,
        bodies: &[Box<RawValue>],
        tenant: Option<&Tenant>,
    ) -> Result<Box<RawValue>, String> {
        let Frame::Json(before, after) = self else {
            let lines = bodies
                .iter()
                .flat_map(|body| json::elements(body.get()).unwrap_or_else(|_| vec![body]));
            return Ok(json::raw_string(&String::from_iter(
                lines.map(|line| json::compact(line.get()) + "\n"),
            )));
        };
        let array = Vec::from_iter(bodies.iter().map(|body| body.get())).join(",");
        let text = format!(
            "{}[{array}]{}",
            filled(before, tenant)?,
            filled(after, tenant)?
        );
        RawValue::from_string(text).map_err(|error| error.to_string())
    }

    pub fn names_tenant(&self) -> bool {
        matches!(self, Frame::Json(before, after) if before.iter().chain(after).any(|part| matches!(part, Part::Tenant)))
    }
}

fn parts(
    text: &str,
    include: impl Fn(&str) -> Result<String, String>,
) -> Result<Vec<Part>, String> {
    let mut parts = Vec::new();
    for (index, text) in text.split("{file:").enumerate() {
        let text = if index == 0 {
            text
        } else {
            let (path, rest) = text.split_once('}').ok_or("write a file as {file:PATH}")?;
            parts.push(Part::Text(inside_a_string(&include(path.trim())?)));
            rest
        };
        for (index, text) in text.split(TENANT).enumerate() {
            parts.extend((index > 0).then_some(Part::Tenant));
            parts.push(Part::Text(text.into()));
        }
    }
    Ok(parts)
}

pub const NO_TENANT: &str = "it has no tenant, and --bulk-body has {tenant}";

fn filled(parts: &[Part], tenant: Option<&Tenant>) -> Result<String, String> {
    let text = |part: &Part| match part {
        Part::Text(text) => Ok(text.clone()),
        Part::Tenant => Ok(inside_a_string(tenant.ok_or(NO_TENANT)?.as_str())),
    };
    parts.iter().map(text).collect()
}

fn inside_a_string(text: &str) -> String {
    let quoted = json::string(text);
    quoted[1..quoted.len() - 1].into()
}
