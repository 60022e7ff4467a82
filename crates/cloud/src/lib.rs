//! Launches whole marcots on Kubernetes and on AWS Lambda MicroVMs.

mod bedrock;
mod lambda;
mod place;

pub use bedrock::bedrock_token;
pub use lambda::Lambda;
pub use place::{Door, Launch, Phase, Place, Station, Stream, Terms};
