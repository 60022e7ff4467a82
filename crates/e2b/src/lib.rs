//! The E2B SDK's protocol, served over the client.
