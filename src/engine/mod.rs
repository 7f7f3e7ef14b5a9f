//! The drain loop and the limiter, with the traits through which they reach the world.

pub mod assembly;
pub mod clock;
pub mod connection;
pub mod event;
pub mod fleet;
pub mod gate;
pub mod handler;
pub mod journal;
pub mod limiter;
pub mod meter;
pub mod queue;
pub mod retry;
pub mod sink;
pub mod store;
pub mod worker;
