//! Sockets as programs use them: with each other on every transport, with libzmq, and with peers that
//! misbehave or die.

#[macro_use]
mod harness;

mod dispatch;
mod faults;
mod loans;
mod moves;
mod patterns;
mod queues;
mod security;
#[cfg(feature = "tokio")]
mod tasks;
mod topics;
mod waiting;

use harness::{Way, Ways};

fn main() -> std::process::ExitCode {
    let groups = [
        patterns::CASES,
        topics::CASES,
        dispatch::CASES,
        queues::CASES,
        loans::CASES,
        moves::CASES,
        security::CASES,
        faults::CASES,
        waiting::CASES,
        #[cfg(feature = "tokio")]
        tasks::CASES,
    ];
    harness::main(&groups, &[faults::ROLES, loans::ROLES, moves::ROLES, queues::ROLES])
}
