//! Ethernet frames in, policy-checked host sockets out.
