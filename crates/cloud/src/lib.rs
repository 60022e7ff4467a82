//! Launches whole marcots on Kubernetes and on AWS Lambda MicroVMs.

mod kubernetes;
mod place;

pub use kubernetes::Kubernetes;
pub use place::{Door, Launch, Phase, Place, Station, Stream, Terms};
