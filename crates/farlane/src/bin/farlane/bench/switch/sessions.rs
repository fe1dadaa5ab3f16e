//! Terminals that share one client of the lock service, which cannot tell whether there is a switch.

use anyhow::Result;
use farlane::lock::{Client, Guard, Pending, Request};

use super::terminals::{Manager, Step};
use super::tpcc::TERMINALS;

pub struct Session {
    client: Client,
    /// By terminal.
    asked: [Option<Pending>; TERMINALS],
    held: [Vec<Guard>; TERMINALS],
}

impl Session {
    pub fn new(client: Client) -> Self {
        Self { client, asked: Default::default(), held: Default::default() }
    }
}

impl Manager for Session {
    fn collect(&mut self, granted: &mut Vec<usize>) -> Result<()> {
        for (terminal, asked) in self.asked.iter_mut().enumerate() {
            if let Some(pending) = asked.take_if(|it| it.is_ready()) {
                self.held[terminal].push(pending.wait()?);
                granted.push(terminal);
            }
        }
        Ok(())
    }

    fn submit(&mut self, steps: impl Iterator<Item = Step>) -> Result<()> {
        let _batch = self.client.batch();
        for Step { terminal, commits, next } in steps {
            if commits {
                self.held[terminal].clear();
            }
            self.asked[terminal] =
                Some(self.client.request(Request::new(next.id as u64, next.mode)));
        }
        Ok(())
    }
}
