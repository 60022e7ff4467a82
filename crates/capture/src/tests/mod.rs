//! Real overlays, checked against a model that applies edits and a walk that reads every file.

mod apply;
mod cases;
mod guest;
mod model;
mod random;
mod rig;
