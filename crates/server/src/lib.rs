//! The API over a Unix socket and HTTP.
