//! Each tenant's own limits: what one process allows it, and how a fleet shares that.

mod account;
mod board;
mod booking;
mod ledger;
mod terms;
mod timetable;

pub use self::account::{Account, Allowance, Holdup};
pub use self::board::{Board, Refused};
pub use self::ledger::{Ask, Ledger};
pub use self::terms::{TenantLimits, TenantRate, Terms};
pub use self::timetable::{Places, Surplus};
