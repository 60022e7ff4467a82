//! What a guest gets of its secrets.

use serde::{Deserialize, Serialize};

use crate::ByteString;

/// Holds the files below. It is in a tmpfs, so file history leaves it out.
pub const TRUST_DIR: &str = "/run/marcot/tls";
/// The sandbox's authority.
pub const AUTHORITY: &str = "ca.pem";
/// That, and the user's own authorities.
pub const ADDED: &str = "added.pem";
/// Those, and the system's.
pub const BUNDLE: &str = "bundle.pem";
/// Points apt at the bundle.
pub const APT_CONFIG: &str = "apt.conf";

#[derive(Serialize, Deserialize)]
pub struct Secrets {
    /// Without one, an earlier one stays, since running processes name its files.
    pub trust: Option<Trust>,
    /// Who owns the files.
    pub user: String,
    /// For `/run/secrets`, in place of the earlier ones.
    pub files: Vec<(String, ByteString)>,
}

impl std::fmt::Debug for Secrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Secrets").finish_non_exhaustive()
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Trust {
    /// By which the host knows the authority again.
    pub label: String,
    pub pem: String,
    /// The guest's files of authorities that its environment named.
    pub own: Vec<String>,
    /// Stands in for the system's authorities while the guest has none.
    pub fallback: Option<String>,
}
