//! The contract with users: specs, operations, replies, events and error codes.
//!
//! Each operation is one request type, listed once in [`operation`] with its reply. Every front and every
//! schema follows from that list. While an operation runs it may take [`Input`] and send [`Event`]s.

mod build;
mod cache;
mod call;
mod cloud;
mod cost;
mod error;
mod exec;
mod file;
mod history;
mod hold;
mod image;
mod model;
mod mount;
mod network;
pub mod operation;
mod posix;
mod project;
mod remote;
mod sandbox;
mod secret;
mod service;
mod system;
mod text;
mod units;
mod upkeep;
mod volume;

pub use build::*;
pub use cache::*;
pub use call::*;
pub use cloud::*;
pub use cost::*;
pub use error::*;
pub use exec::*;
pub use file::*;
pub use history::*;
pub use hold::*;
pub use image::*;
pub use jiff::Timestamp;
pub use model::*;
pub use mount::*;
pub use network::*;
pub use operation::{Operation, Request};
pub use posix::*;
pub use project::*;
pub use remote::*;
pub use sandbox::*;
pub use secret::*;
pub use service::*;
pub use system::*;
pub use text::*;
pub use units::*;
pub use upkeep::*;
pub use volume::*;
