//! The behaviour suite: it drives the `marcot` binary as a user would.
//!
//! A test is a function of a [`harness::World`], listed in its module's `CASES` with the modes that it runs
//! in. It is named `MODE::MODULE::FUNCTION`, so that `cargo test --test behaviour -- vm::exec::` picks some.

#[macro_use]
mod harness;

mod agents;
mod basics;
mod branches;
mod building;
mod capture;
mod cli;
mod confinement;
mod copy;
mod crashes;
mod exec;
mod files;
mod history;
mod hostile_input;
mod images;
mod jobs;
mod kernels;
mod kubernetes;
mod language_models;
mod lifecycle;
mod limits;
mod logs;
mod machines;
mod models;
mod mounts;
mod network;
mod ordeals;
mod projects;
mod quarantine;
mod reading;
mod remotes;
mod repos;
mod sdk;
mod secrets;
mod serving;
mod ssh;
mod storage;
mod supervision;
mod terminal;
mod transfer;
mod upgrades;
mod volumes;

fn main() -> std::process::ExitCode {
    harness::main(&[
        agents::CASES,
        basics::CASES,
        branches::CASES,
        building::CASES,
        capture::CASES,
        cli::CASES,
        confinement::CASES,
        copy::CASES,
        crashes::CASES,
        exec::CASES,
        files::CASES,
        history::CASES,
        hostile_input::CASES,
        images::CASES,
        jobs::CASES,
        kernels::CASES,
        kubernetes::CASES,
        language_models::CASES,
        lifecycle::CASES,
        limits::CASES,
        logs::CASES,
        machines::CASES,
        models::CASES,
        mounts::CASES,
        network::CASES,
        ordeals::CASES,
        projects::CASES,
        quarantine::CASES,
        reading::CASES,
        remotes::CASES,
        repos::CASES,
        sdk::CASES,
        secrets::CASES,
        serving::CASES,
        ssh::CASES,
        storage::CASES,
        supervision::CASES,
        terminal::CASES,
        transfer::CASES,
        upgrades::CASES,
        volumes::CASES,
    ])
}
