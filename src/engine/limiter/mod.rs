//! Tokens, each of which pays for a request. A [`Budget`] grants them from what its background tasks have secured in a store.
//!
//! Each limit has a file here for its I/O, and one of the same name in `policy::limits` for its decisions.

mod board;
mod bookings;
mod budget;
mod control;
mod in_flight;
mod pacer;
mod quota;
mod reservation;
mod settings;
mod tenants;
mod token;
mod watch;

pub use self::budget::Budget;
pub use self::settings::{COSTLESS, Settings, TENANTLESS};
pub use self::tenants::Tenants;
pub use self::token::{Clearance, Expected, Limiter, Outlook, PermitRequest, Signal, Token};
