//! How much to take on: tasks, receives, and the flow that they follow.

pub mod deferral;
pub mod flow;
pub mod keeping;
pub mod plan;
pub mod receives;
pub mod scaling;
pub mod share;
