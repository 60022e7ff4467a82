//! An SSH server on the host's side, for guests with no sshd.
