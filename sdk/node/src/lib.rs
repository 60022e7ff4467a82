//! The native half of the Node SDK.
