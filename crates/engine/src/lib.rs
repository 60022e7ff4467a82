//! Lifecycle, supervisor and history.
