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
mod copy;
mod crashes;
mod exec;
mod files;
mod history;
mod images;
mod jobs;
mod lifecycle;
mod limits;
mod logs;
mod machines;
mod models;
mod network;
mod projects;
mod quarantine;
mod reading;
mod repos;
mod sdk;
mod secrets;
mod serving;
mod ssh;
mod storage;
mod terminal;
mod transfer;

fn main() -> std::process::ExitCode {
    harness::main(&[
        agents::CASES,
        basics::CASES,
        branches::CASES,
        building::CASES,
        capture::CASES,
        cli::CASES,
        copy::CASES,
        crashes::CASES,
        exec::CASES,
        files::CASES,
        history::CASES,
        images::CASES,
        jobs::CASES,
        lifecycle::CASES,
        limits::CASES,
        logs::CASES,
        machines::CASES,
        models::CASES,
        projects::CASES,
        network::CASES,
        quarantine::CASES,
        reading::CASES,
        repos::CASES,
        secrets::CASES,
        serving::CASES,
        ssh::CASES,
        sdk::CASES,
        storage::CASES,
        terminal::CASES,
        transfer::CASES,
    ])
}
