//! Where requests go: one base URL, or one for each tenant. A tenant's name can never choose another domain.

use std::str::FromStr;

use super::base::Base;
use super::template::{Place, Reference, Template};
use crate::http::base::http_url;
use crate::model::tenant::Tenant;

use url::Url;

/// Stands for the tenant, to show where in the URL its name falls.
const MARK: &str = "drainer-tenant";

#[derive(Clone)]
pub enum Target {
    /// With the name and the value of each variable that it was made of.
    Fixed(Base, Vec<(String, String)>),
    Varying {
        template: Template,
        text: String,
    },
}

impl FromStr for Target {
    type Err = String;

    /// The error never quotes the URL, which may hold a password.
    fn from_str(text: &str) -> Result<Target, String> {
        let template: Template = text.parse()?;
        let sample = MARK.parse()?;
        let varying = Target::Varying {
            template: template.clone(),
            text: text.into(),
        };
        let variable = |reference: &Reference| match &reference.place {
            Place::Variable(name) => std::env::var(name).ok(),
            _ => None,
        };
        // What needs no fetch is checked now.
        let Some(filled) = varying
            .fill(Some(&sample), |reference| variable(reference).ok_or(()))
            .ok()
        else {
            return Ok(varying);
        };
        let base = filled?;
        Ok(if template.names_tenant() {
            varying
        } else {
            let named =
                |reference: Reference| Some((reference.place.name().into(), variable(&reference)?));
            Target::Fixed(base, template.references(None).filter_map(named).collect())
        })
    }
}

impl Target {
    pub fn as_str(&self) -> &str {
        match self {
            Target::Fixed(base, _) => base.as_str(),
            Target::Varying { text, .. } => text,
        }
    }

    pub fn template(&self) -> Option<&Template> {
        match self {
            Target::Fixed(..) => None,
            Target::Varying { template, .. } => Some(template),
        }
    }

    pub fn names_tenant(&self) -> bool {
        self.template().is_some_and(Template::names_tenant)
    }

    /// The outer error is `read`'s, and the inner says why the URL is unfit.
    pub fn fill<E>(
        &self,
        tenant: Option<&Tenant>,
        mut read: impl FnMut(&Reference) -> Result<String, E>,
    ) -> Result<Result<Base, String>, E> {
        let template = match self {
            Target::Fixed(base, _) => return Ok(Ok(base.clone())),
            Target::Varying { template, .. } => template,
        };
        let mut has_empty_part = false;
        let mut read = |reference: &Reference| {
            read(reference).inspect(|value| has_empty_part |= value.trim().is_empty())
        };
        let marked = template.with_tenant_as(MARK).fill(tenant, &mut read)?;
        let filled = template.fill(tenant, &mut read)?;
        let checked = || {
            if has_empty_part {
                return Err(
                    "a ${...} in it is empty, so it would name something else; give it a value"
                        .into(),
                );
            }
            check_host(Base::parse(&marked)?.url(), tenant)?;
            Ok(Base::parse(&filled)?)
        };
        Ok(checked())
    }
}

/// `text` with `{tenant}` filled in, as for a base URL. With no tenant it is a sample.
pub fn url_for(text: &str, tenant: Option<&Tenant>) -> Result<Url, String> {
    let marked = http_url(&text.replace("{tenant}", MARK))?;
    check_host(&marked, tenant)?;
    let name = tenant.map_or(MARK, Tenant::as_str);
    Ok(http_url(&text.replace("{tenant}", name))?)
}

fn check_host(marked: &Url, tenant: Option<&Tenant>) -> Result<(), String> {
    let Some((_, after)) = marked.host_str().and_then(|host| host.rsplit_once(MARK)) else {
        return Ok(());
    };
    let domain = after.split_once('.').map_or("", |(_, domain)| domain);
    if !domain.trim_end_matches('.').contains('.') && domain != "localhost" {
        return Err(
            "a fixed domain must follow {tenant}, as in https://{tenant}.example.com".into(),
        );
    }
    let name = tenant.map_or(MARK, Tenant::as_str);
    let is_label = (1..=63).contains(&name.len())
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        && name.trim_matches('-') == name;
    is_label.then_some(()).ok_or_else(|| {
        format!(
            "the tenant `{name}` cannot be part of a host's name; use letters and \
            digits, with hyphens only inside"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn base(target: &str, tenant: &str) -> Result<String, String> {
        let target: Target = target.parse()?;
        let filled = target.fill(Some(&tenant.parse()?), |_| {
            Ok::<_, String>("example.com".into())
        })?;
        filled.map(|base| base.as_str().into())
    }

    #[test]
    fn a_name_is_one_label_before_a_fixed_domain() {
        assert_eq!(
            base("https://{tenant}.example.com/{tenant}", "a-1").unwrap(),
            "https://a-1.example.com/a-1"
        );
        assert_eq!(
            base("https://example.com/{tenant}", "a@b.c").unwrap(),
            "https://example.com/a@b.c"
        );
        for name in ["a@b.c", "a.b", "a_b", "-a"] {
            assert!(
                base("https://{tenant}.example.com", name).is_err(),
                "{name}"
            );
            assert!(
                base("https://{tenant}.${file:domain}", name).is_err(),
                "{name}"
            );
        }
        for target in [
            "https://{tenant}",
            "https://{tenant}.com",
            "https://example.com{tenant}",
            "https://example.{tenant}",
            "https://example.com:{tenant}",
            "http://10.0.0.{tenant}",
            "https://${file:domain}{tenant}",
        ] {
            assert!(base(target, "1").is_err(), "{target}");
        }
    }
}
