//! A setting's value, with `{tenant}`, `${NAME}`, `${file:PATH}`, `${exec:COMMAND}` and `${aws:SECRET#field}` in it.

use std::str::FromStr;

use crate::aws;
use crate::model::tenant::Tenant;
use crate::model::text::excerpt;

const TENANT: &str = "{tenant}";

/// Where a secret is kept.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Variable(String),
    File(String),
    Aws(String),
    /// A tenant's name holds nothing that could split a word of it.
    Command(String),
}

impl Place {
    pub fn name(&self) -> &str {
        let (Place::Variable(name) | Place::File(name) | Place::Aws(name) | Place::Command(name)) =
            self;
        name
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub place: Place,
    /// Of a secret that is a JSON object.
    pub field: Option<String>,
}

impl Reference {
    fn parse(text: &str) -> Result<Reference, String> {
        let (place, field) = match text.split_once(':') {
            Some(("file", path)) => (Place::File(path.into()), None),
            Some(("exec", command)) => (Place::Command(checked_command(command)?), None),
            Some(("aws", rest)) => match rest.split_once('#') {
                Some((secret, field)) => (Place::Aws(secret.into()), Some(field.into())),
                None => (Place::Aws(rest.into()), None),
            },
            _ => (Place::Variable(text.into()), None),
        };
        if matches!(place, Place::Aws(_)) {
            aws::require("${aws:...}").map_err(|error| error.to_string())?;
        }
        // Whoever writes a job could otherwise have any variable, file or secret sent to the API.
        if place.name().replace(TENANT, "").is_empty() {
            let text = excerpt(text, 60);
            return Err(format!(
                "${{{text}}} needs fixed text in its name\nhint: write it as in ${{KEY_{TENANT}}} or ${{file:keys/{TENANT}}}"
            ));
        }
        // AWS takes the end of an ARN for its random suffix, so one tenant's name could find another's secret.
        if matches!(&place, Place::Aws(secret) if secret.starts_with("arn:") && secret.contains(TENANT))
        {
            return Err(format!(
                "an ARN cannot hold {TENANT}\nhint: give the secret's name, as in ${{aws:crm/{TENANT}}}"
            ));
        }
        Ok(Reference { place, field })
    }

    fn names_tenant(&self) -> bool {
        self.place.name().contains(TENANT)
            || self
                .field
                .as_ref()
                .is_some_and(|field| field.contains(TENANT))
    }

    fn of(&self, tenant: Option<&Tenant>) -> Reference {
        let place = match &self.place {
            Place::Variable(name) => Place::Variable(with(name, tenant)),
            Place::File(path) => Place::File(with(path, tenant)),
            Place::Aws(secret) => Place::Aws(with(secret, tenant)),
            Place::Command(command) => Place::Command(with(command, tenant)),
        };
        Reference {
            place,
            field: self.field.as_ref().map(|field| with(field, tenant)),
        }
    }
}

fn checked_command(command: &str) -> Result<String, String> {
    match shlex::split(command).as_deref() {
        None | Some([]) => Err("${exec:...} is empty, or has a quote that never closes".into()),
        Some([program, ..]) if program.contains(TENANT) => Err(format!(
            "a tenant cannot choose the program of ${{exec:...}}\nhint: pass {TENANT} as an argument"
        )),
        Some(_) => Ok(command.into()),
    }
}

fn with(text: &str, tenant: Option<&Tenant>) -> String {
    tenant.map_or_else(
        || text.into(),
        |tenant| text.replace(TENANT, tenant.as_str()),
    )
}

#[derive(Clone, Debug)]
enum Piece {
    Text(String),
    Secret(Reference),
}

#[derive(Clone, Debug)]
pub struct Template(Vec<Piece>);

impl FromStr for Template {
    type Err = String;

    fn from_str(mut rest: &str) -> Result<Template, String> {
        let mut pieces = Vec::new();
        while let Some((text, inside)) = rest.split_once("${") {
            let is_own = |(end, _): &(usize, &str)| !inside[..=*end].ends_with(TENANT);
            let closing = inside.match_indices('}').find(is_own);
            let (end, _) = closing.ok_or("a `${` is never closed\nhint: write ${NAME}")?;
            pieces.push(Piece::Text(text.into()));
            pieces.push(Piece::Secret(Reference::parse(&inside[..end])?));
            rest = &inside[end + 1..];
        }
        pieces.push(Piece::Text(rest.into()));
        Ok(Template(pieces))
    }
}

impl Template {
    pub fn names_tenant(&self) -> bool {
        self.0.iter().any(|piece| match piece {
            Piece::Text(text) => text.contains(TENANT),
            Piece::Secret(reference) => reference.names_tenant(),
        })
    }

    /// Whether a name that starts with a hyphen would reach a command as an option.
    pub fn starts_an_argument_with_tenant(&self) -> bool {
        self.0.iter().any(|piece| match piece {
            Piece::Secret(Reference {
                place: Place::Command(command),
                ..
            }) => shlex::split(command)
                .unwrap_or_default()
                .iter()
                .any(|word| word.starts_with(TENANT)),
            _ => false,
        })
    }

    /// Its own text has `name` for the tenant. Its secrets are still the tenant's.
    pub fn with_tenant_as(&self, name: &str) -> Template {
        let rename = |piece: &Piece| match piece {
            Piece::Text(text) => Piece::Text(text.replace(TENANT, name)),
            secret => secret.clone(),
        };
        Template(self.0.iter().map(rename).collect())
    }

    /// The one place that holds the whole of its value, if one does.
    pub fn sole(&self, tenant: Option<&Tenant>) -> Option<Reference> {
        match self.0.as_slice() {
            [
                Piece::Text(before),
                Piece::Secret(reference),
                Piece::Text(after),
            ] if before.is_empty() && after.is_empty() => Some(reference.of(tenant)),
            _ => None,
        }
    }

    /// What is sent as it is written.
    pub fn fixed_text(&self) -> String {
        let text = |piece: &Piece| match piece {
            Piece::Text(text) => text.replace(TENANT, ""),
            Piece::Secret(_) => String::new(),
        };
        self.0.iter().map(text).collect()
    }

    /// With no tenant, only those that need none.
    pub fn references(&self, tenant: Option<&Tenant>) -> impl Iterator<Item = Reference> {
        self.0.iter().filter_map(move |piece| match piece {
            Piece::Secret(reference) if tenant.is_some() || !reference.names_tenant() => {
                Some(reference.of(tenant))
            }
            _ => None,
        })
    }

    /// A secret's own text is never searched for more to fill in.
    pub fn fill<E>(
        &self,
        tenant: Option<&Tenant>,
        mut secret: impl FnMut(&Reference) -> Result<String, E>,
    ) -> Result<String, E> {
        let fill = |piece: &Piece| match piece {
            Piece::Text(text) => Ok(with(text, tenant)),
            Piece::Secret(reference) => secret(&reference.of(tenant)),
        };
        self.0.iter().map(fill).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tenant_is_put_in_text_and_in_each_kind_of_place() {
        let template: Template =
            "{tenant}:${K_{tenant}} ${file:k/{tenant}.key} ${aws:crm/{tenant}#{tenant}}"
                .parse()
                .unwrap();
        let shown = |it: &Reference| {
            Ok::<_, ()>(format!(
                "{:?}{}",
                it.place,
                it.field.clone().unwrap_or_default()
            ))
        };
        assert_eq!(
            template.fill(Some(&"a-B".parse().unwrap()), shown).unwrap(),
            r#"a-B:Variable("K_a-B") File("k/a-B.key") Aws("crm/a-B")a-B"#
        );
    }

    #[test]
    fn a_tenant_cannot_be_the_whole_name_of_a_secret() {
        for text in [
            "${{tenant}}",
            "${file:{tenant}}",
            "${aws:{tenant}#token}",
            "${{tenant}{tenant}}",
            "${}",
        ] {
            assert!(
                text.parse::<Template>()
                    .unwrap_err()
                    .contains("needs fixed text"),
                "{text}"
            );
        }
    }
}
