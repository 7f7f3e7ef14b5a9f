//! Permits to send. A [`Budget`] grants them from what its keepers have secured in a store.
//!
//! Each limit has a file here for its I/O, and one of the same name in `policy::limits` for its decisions.

mod board;
mod bookings;
mod budget;
mod control;
mod in_flight;
mod pacer;
mod permit;
mod quota;
mod reservation;
mod settings;
mod tenants;
mod watch;

pub use self::budget::Budget;
pub use self::permit::{Clearance, Limiter, Outlook, Permit, Signal, Wish};
pub use self::settings::{COSTLESS, Settings, TENANTLESS};
pub use self::tenants::Tenants;
