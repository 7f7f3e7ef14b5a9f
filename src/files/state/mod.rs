//! `run`'s state file: jobs, results and documents in one SQLite database.

mod aftermath;
mod changed;
mod claims;
mod damage;
mod docs;
mod file;
mod identical;
mod keeping;
mod known;
mod load;
mod order;
mod outcomes;
pub mod queue;
mod redo;
mod rejudge;
mod schema;

pub use self::file::StateFile;
pub use self::identical::Sharers;
pub use self::keeping::{Earlier, SALTED, Sending};
pub use self::known::{Entry, Part};
pub use self::load::{Load, Loaded, Outlook, Wishes};
pub use self::outcomes::{OpenJob, Reach, Results, Totals};
pub use self::redo::Redo;
