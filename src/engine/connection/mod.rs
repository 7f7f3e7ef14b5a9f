//! Connections to the API, opened ahead of need.
//!
//! A request that waited for a handshake would arrive on top of those sent after it. So a job takes its
//! permit only once a [`Connection`] is ready to carry it.

mod link;
mod notice;
mod pool;

pub use self::link::{Body, Dialed, Dialer, Link, Lost, whole_body};
pub use self::notice::Notice;
pub use self::pool::{Connection, Idleness, Pool, Starts};
