//! The native half of the Python SDK.
