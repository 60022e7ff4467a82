//! Launches whole marcots on Kubernetes and on AWS Lambda MicroVMs, and makes tokens for Amazon Bedrock.

mod bedrock;
mod kubernetes;
mod lambda;
mod place;

pub use bedrock::bedrock_token;
pub use kubernetes::Kubernetes;
pub use lambda::Lambda;
pub use place::{Door, Launch, Phase, Place, Station, Stream, Terms};

/// Of the environment. One that is empty counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// An error's message, with those of its sources that it leaves out.
fn causes(error: &dyn std::error::Error) -> String {
    std::iter::successors(error.source(), |it| it.source()).fold(error.to_string(), |text, cause| {
        if text.contains(&cause.to_string()) { text } else { format!("{text}: {cause}") }
    })
}
