//! PID 1 in the guest.
