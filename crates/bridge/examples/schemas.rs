//! Prints what `sdk/generate.py` makes the SDKs from.

fn main() {
    println!("{:#}", marcot_bridge::schemas());
}
