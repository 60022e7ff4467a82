//! Finds what changed in an overlay's writable layer, and writes changes back.
