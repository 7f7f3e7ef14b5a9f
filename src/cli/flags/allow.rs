//! The one way to say "I mean it".

use crate::model::allow::{Allowed, Doubt};

#[derive(clap::Args)]
pub struct AllowFlag {
    /// Go on with what is otherwise refused as probably not meant; the refusal names its kind; repeatable
    #[arg(long, value_name = "KIND", value_delimiter = ',', ignore_case = true)]
    allow: Vec<Doubt>,
}

impl AllowFlag {
    pub fn allowed(&self) -> Allowed {
        Allowed(self.allow.clone())
    }
}
