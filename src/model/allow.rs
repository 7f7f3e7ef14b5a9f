//! What is refused because it was probably not meant, until the user says that it is.

use clap::ValueEnum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Doubt {
    Totals,
    Placeholders,
    Cells,
    SameRequest,
    UnknownBatch,
    Http,
    AnyCaller,
    FixedToken,
}

/// From `--allow`.
#[derive(Clone, Debug, Default)]
pub struct Allowed(pub Vec<Doubt>);

impl Allowed {
    /// `cause` names the place, what is wrong and how to mend it.
    pub fn check(&self, doubt: Doubt, cause: impl FnOnce() -> String) -> Result<(), String> {
        if self.0.contains(&doubt) {
            return Ok(());
        }
        let kind = doubt.to_possible_value().expect("each has a name");
        Err(format!(
            "{}; if it is meant so, give --allow {}",
            cause(),
            kind.get_name()
        ))
    }
}
