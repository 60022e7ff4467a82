//! Launches whole marcots on Kubernetes and on AWS Lambda MicroVMs.

mod bedrock;
mod kubernetes;
mod lambda;
mod place;

pub use bedrock::bedrock_token;
pub use kubernetes::Kubernetes;
pub use lambda::Lambda;
pub use place::{Door, Launch, Phase, Place, Station, Stream, Terms};
