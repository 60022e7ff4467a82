//! Launches whole marcots on Kubernetes and on AWS Lambda MicroVMs.

mod place;

pub use place::{Door, Launch, Phase, Place, Station, Stream, Terms};
