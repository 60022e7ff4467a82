//! A user's project in a sandbox: repositories, synced directories, marcot.yaml and agent profiles.
