//! Builds an image from a Dockerfile, each step a cached node.
