//! Every decision, as pure functions and state machines. No I/O and no clock: time is an argument.

pub mod batch;
pub mod bulk;
pub mod failures;
pub mod limits;
pub mod replies;
pub mod sizing;
pub mod tokens;
pub mod writes;
