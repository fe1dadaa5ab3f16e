//! A socket between standard input and standard output.

use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, IsTerminal, StdoutLock, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use farlane::mq::{self, Context, Error, Flags, Item, Kind, Message, Ready, Socket};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::{GRACE, endpoints};
use crate::output::Output;

const MAX_LINE: usize = 1 << 30;

/// A signal that comes while a socket spins ends no wait, so none lasts longer than this.
const PATIENCE: Duration = Duration::from_millis(500);

/// There is no more input, or a signal has come.
#[derive(Debug)]
struct Finished;

impl std::fmt::Display for Finished {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("finished")
    }
}

impl std::error::Error for Finished {}

pub struct Terminal {
    pub socket: Socket,
    count: Option<u64>,
    timeout: Option<Duration>,
    /// How long one call waits.
    pub patience: Duration,
    /// `None` once it has ended.
    input: Option<BufReader<File>>,
    is_first_line: bool,
    printed: BufWriter<StdoutLock<'static>>,
    output: Output,
    /// A signal sets the one, and makes the other readable.
    stop: Arc<AtomicBool>,
    signals: UnixStream,
    is_draining: bool,
}

impl Terminal {
    pub fn open(kind: Kind, flags: &super::Flags, output: Output) -> Result<Self> {
        let (stop, (signals, raised)) = (crate::stop_flag()?, UnixStream::pair()?);
        for signal in [SIGINT, SIGTERM] {
            signal_hook::low_level::pipe::register(signal, raised.try_clone()?)?;
        }
        let super::Flags { ref endpoints, count, timeout } = *flags;
        let mut socket = endpoints::open(&Context::new()?, kind, &endpoints.0, timeout)?;
        let patience = timeout
            .map_or(PATIENCE, |it| it.div_f64(it.div_duration_f64(PATIENCE).ceil().max(1.0)));
        socket.configure(|options| {
            (options.send_timeout, options.receive_timeout) = (Some(patience), Some(patience));
            options.interruptible = true;
            // Jobs beyond the count are better left for other workers.
            options.receive_mark =
                options.receive_mark.min(count.unwrap_or(u64::MAX).max(1) as usize);
        })?;
        Ok(Self {
            socket,
            patience,
            count,
            timeout,
            input: Some(BufReader::new(io::stdin().as_fd().try_clone_to_owned()?.into())),
            is_first_line: true,
            printed: BufWriter::new(io::stdout().lock()),
            output,
            stop,
            signals,
            is_draining: false,
        })
    }

    /// Does `first`, then `step` for each message, and then waits until all has been sent.
    pub fn repeat(
        mut self,
        first: impl FnOnce(&mut Self) -> Result<()>,
        mut step: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let count = self.count.unwrap_or(u64::MAX);
        let result = first(&mut self).and_then(|()| (0..count).try_for_each(|_| step(&mut self)));
        let result = unless_finished(result).and_then(|()| unless_finished(self.finish_sending()));
        let is_sent = self.socket.flush(Some(GRACE)).is_ok();
        let abandoned = self.socket.counts()?.abandoned;
        let is_cut_short = result.is_err() || self.stop.load(Ordering::Relaxed);
        let linger = if is_cut_short {
            Some(if is_sent { GRACE } else { Duration::ZERO })
        } else {
            self.timeout
        };
        self.socket.configure(|options| options.linger = linger)?;
        self.printed.flush()?;
        // Nothing is left to tidy up, so from here a signal may simply end the process.
        self.stop.store(true, Ordering::Relaxed);
        drop(self.socket);
        match (result, is_sent) {
            (result, false) => Err(result
                .err()
                .unwrap_or(anyhow!("it was stopped"))
                .context("some lines are lost")),
            (Ok(()), _) if abandoned > 0 => {
                bail!("{abandoned} messages were lost with peers that left")
            }
            (result, _) => result,
        }
    }

    fn finish_sending(&mut self) -> Result<()> {
        let patience = Some(self.patience);
        self.until_ready(|socket, _| socket.flush(patience))
    }

    pub fn send_line(&mut self) -> Result<()> {
        let line = self.read_line()?.ok_or(Finished)?;
        self.until_ready(|socket, waits| socket.send_with(&line, flags(waits)))
    }

    pub fn print_message(&mut self) -> Result<()> {
        let parts = self.receive()?;
        self.print(&parts)
    }

    pub fn answer(&mut self, quiet: bool) -> Result<()> {
        let request = self.receive()?;
        if !quiet {
            self.print(&request)?;
        }
        match self.read_line()? {
            Some(line) => Ok(self.socket.send(line)?),
            None => Ok(self.socket.send_parts(&request)?),
        }
    }

    fn receive(&mut self) -> Result<Vec<Message>> {
        let mut parts = vec![Message::new()];
        self.until_ready(|socket, waits| socket.recv_into(&mut parts[0], flags(waits)))?;
        if parts[0].more() {
            parts.extend(self.socket.recv_parts()?);
        }
        Ok(parts)
    }

    /// Prints a message as one line, with tabs between its parts.
    fn print(&mut self, parts: &[Message]) -> Result<()> {
        let texts = || parts.iter().map(|part| String::from_utf8_lossy(part));
        if self.output.json {
            serde_json::to_writer(
                &mut self.printed,
                &serde_json::json!({ "parts": texts().collect::<Vec<_>>() }),
            )?;
        } else if self.printed.get_ref().is_terminal() {
            // A peer's bytes must not drive the terminal.
            let shown: Vec<_> =
                texts().map(|text| text.replace(char::is_control, "\u{fffd}")).collect();
            self.printed.write_all(shown.join("\t").as_bytes())?;
        } else {
            self.printed
                .write_all(&parts.iter().map(|part| &**part).collect::<Vec<_>>().join(&b'\t'))?;
        }
        Ok(self.printed.write_all(b"\n")?)
    }

    /// The next line without its ending, as any editor writes that.
    fn read_line(&mut self) -> Result<Option<Vec<u8>>> {
        let mut line = Vec::new();
        while let Some(input) = self.input.as_mut().filter(|_| !line.ends_with(b"\n")) {
            if input.buffer().is_empty() {
                self.printed.flush()?;
                let mut items = [self.signals.as_fd(), input.get_ref().as_fd()]
                    .map(|fd| Item::descriptor(fd, Ready::READ));
                if mq::poll(&mut items, None).is_err() || self.stop.load(Ordering::Relaxed) {
                    self.input = None;
                    return Ok(None);
                }
            }
            let mut buffered = input.fill_buf()?;
            match buffered.read_until(b'\n', &mut line)? {
                0 => self.input = None,
                count => input.consume(count),
            }
            ensure!(
                line.len() <= MAX_LINE,
                "a line is over the limit of 1 GiB; is the input text?"
            );
        }
        let has_mark =
            std::mem::take(&mut self.is_first_line) && line.starts_with("\u{feff}".as_bytes());
        line.drain(..if has_mark { 3 } else { 0 });
        let is_line = !line.is_empty();
        line.pop_if(|last| *last == b'\n').map(|_| line.pop_if(|last| *last == b'\r'));
        Ok(is_line.then_some(line))
    }

    /// Makes a call, which is told whether it may wait, until it gets through.
    pub fn until_ready<T>(
        &mut self,
        mut call: impl FnMut(&mut Socket, bool) -> mq::Result<T>,
    ) -> Result<T> {
        let mut waited = Duration::ZERO;
        loop {
            // A worker that is told to stop finishes the jobs that it was dealt.
            if self.stop.load(Ordering::Relaxed) && !std::mem::replace(&mut self.is_draining, true)
            {
                self.socket.withdraw().or(Err(Finished))?;
                (self.timeout, waited) = (Some(GRACE), Duration::ZERO);
            }
            // What has been printed is flushed before any wait.
            let waits = self.printed.buffer().is_empty();
            match call(&mut self.socket, waits) {
                Err(Error::NotReady) if waits => waited += self.patience,
                Err(Error::NotReady | Error::Interrupted) => self.printed.flush()?,
                Err(Error::Withdrawn) => return Err(Finished.into()),
                result => return Ok(result?),
            }
            if let Some(timeout) = self.timeout.filter(|&timeout| waits && waited >= timeout) {
                bail!("no peer was ready within {timeout:?}; is one running there?");
            }
        }
    }
}

fn unless_finished(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.is::<Finished>() { Ok(()) } else { Err(error) })
}

fn flags(waits: bool) -> Flags {
    if waits { Flags::empty() } else { Flags::DONT_WAIT }
}
