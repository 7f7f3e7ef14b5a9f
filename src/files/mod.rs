//! Files on this machine: the input, the state file, and results.

pub mod input;
pub mod replace;
pub mod results;
pub mod sink;
pub mod state;

use std::path::{Path, PathBuf};

/// `path` with `suffix` added to its name.
pub fn beside(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}
