//! Secrets that stay on the host: their sources, and the proxy that puts them into requests.
