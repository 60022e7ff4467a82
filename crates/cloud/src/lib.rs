//! Launches whole marcots on Kubernetes and on AWS Lambda MicroVMs.
