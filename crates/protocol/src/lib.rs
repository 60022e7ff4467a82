//! What the host and the guest say to each other.
//!
//! One byte stream carries many [`mux`] streams. The host opens each with a [`Request`], whose
//! documentation says what follows on that stream.
//!
//! An old agent lives on in saved memory, and messages are encoded by position. So a released type never
//! changes: a new version appends enum variants and raises [`VERSION`], and the host sends them only to an
//! agent that has announced that version.

pub mod edit;
pub mod file;
mod frame;
pub mod job;
pub mod mux;
pub mod net;
pub mod netlink;
mod request;
pub mod secrets;

pub use request::*;

/// The version that this build speaks.
pub const VERSION: u32 = 1;
/// The oldest agent that this build can drive.
pub const OLDEST_VERSION: u32 = 1;

/// Bytes that need not be UTF-8: a path, an argument, an attribute.
pub type ByteString = serde_bytes::ByteBuf;
