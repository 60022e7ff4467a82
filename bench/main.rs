//! Measures marcot beside its peers, and prints a table. Run it as root on an idle machine, with `make bench`.
//! docs/performance.md explains each row.

mod checkout;
mod history;
mod kernel;
mod machine;
mod network;
mod remotes;
mod repo;
mod rig;
mod scale;
mod sdk;
mod serving;
mod start;
mod streams;

use rig::Rig;

type Part = (&'static str, fn(&Rig));

const PARTS: &[Part] = &[
    ("start", start::commands),
    ("restore", machine::starting),
    ("import", start::import),
    ("streams", streams::measure),
    ("history", history::measure),
    ("space", history::space),
    ("repo", repo::measure),
    ("machine", machine::measure),
    ("forks", machine::idle_forks),
    ("files", scale::files),
    ("nodes", scale::nodes),
    ("sandboxes", scale::sandboxes),
    ("kernel", kernel::measure),
    ("serve", serving::overhead),
    ("load", serving::load),
    ("sdk", sdk::measure),
    ("remotes", remotes::measure),
    ("network", network::measure),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    if let Some(unknown) = wanted.iter().find(|name| PARTS.iter().all(|(part, _)| part != name)) {
        panic!(
            "there is no part `{unknown}`; there are {:?}",
            Vec::from_iter(PARTS.iter().map(|(name, _)| name))
        );
    }
    let rig = Rig::new();
    println!("| work | marcot | baseline | ratio | goal |\n|---|---|---|---|---|");
    for (name, measure) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|wanted| wanted == name) {
            measure(&rig);
        }
    }
}
