//! Runs each case once for each way that it asks for. A case that needs another process starts this
//! executable again, in one of the *roles*.

mod end;
mod process;
mod raw;
mod way;

use std::panic::resume_unwind;
use std::process::ExitCode;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

pub use end::End;
use farlane_mq::kind::Fixed;
use farlane_mq::{Context, Error, Flags, Happened, Message, Monitor, Options, Socket};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
pub use process::Process;
pub use raw::Raw;
pub use way::{Way, Ways};

/// A wait that only a hang outlasts, however loaded the machine is.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Long enough for whatever is on its way to arrive, where a case shows that nothing does.
pub const SETTLE: Duration = Duration::from_millis(200);

type Cases = &'static [(&'static str, &'static str, Ways, fn(&Way))];
type Roles = &'static [(&'static str, fn(&str))];

/// Lists a module's cases as `CASES`, each under the ways that it is run on.
macro_rules! cases {
    ($($ways:ident: $($case:ident),*;)*) => {
        pub const CASES: &[(&str, &str, $crate::Ways, fn(&$crate::Way))] =
            &[$($((module_path!(), stringify!($case), $crate::Ways::$ways, $case),)*)*];
    };
}

/// Lists a module's roles as `ROLES`. Each is given an endpoint.
macro_rules! roles {
    ($($role:ident),*) => {
        pub const ROLES: &[(&str, fn(&str))] = &[$((stringify!($role), $role)),*];
    };
}

struct Skipped(String);

pub fn skip(reason: impl ToString) -> ! {
    resume_unwind(Box::new(Skipped(reason.to_string())))
}

pub fn main(groups: &[Cases], roles: &[Roles]) -> ExitCode {
    if let [_, flag, name, endpoint] = &std::env::args().collect::<Vec<_>>()[..]
        && flag == process::ROLE
    {
        let role = roles.iter().copied().flatten().find(|(other, _)| other == name);
        role.expect("it is listed").1(endpoint);
        return ExitCode::SUCCESS;
    }
    let scratch = tempfile::tempdir().unwrap();
    // SAFETY: there is no other thread yet.
    unsafe {
        std::env::set_var("FARLANE_RUNTIME_DIR", scratch.path());
        std::env::set_var("FARLANE_AUTH", "none");
        std::env::set_var("FI_UNIVERSE_SIZE", "16");
        std::env::set_var("FI_OFI_RXM_MSG_RX_SIZE", "128");
        std::env::set_var("FI_PROVIDER", std::env::var("FI_PROVIDER").unwrap_or("tcp".into()));
        std::env::remove_var("FARLANE_LANE");
    }
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let limit = rustix::process::Rlimit { current: limit, maximum: limit };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();

    let mut trials = Vec::new();
    for &(module, name, ways, case) in groups.iter().copied().flatten() {
        for way in ways.list() {
            let name = format!("{}::{name}::{way}", module.trim_start_matches("sockets::"));
            trials.push(Trial::ignorable_test(name, move || run(case, way)));
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}

/// A case that hangs is left behind on its thread.
fn run(case: fn(&Way), way: Way) -> Result<Completion, Failed> {
    let (is_running, ended) = mpsc::channel::<()>();
    let thread = std::thread::spawn(move || {
        let _until_it_ends = is_running;
        case(&{ way });
    });
    if ended.recv_timeout(PATIENCE * 4) == Err(RecvTimeoutError::Timeout) {
        return Err("it hung".into());
    }
    match thread.join().map_err(|panic| panic.downcast::<Skipped>()) {
        Ok(()) => Ok(Completion::Completed),
        Err(Ok(skipped)) => Ok(Completion::ignored_with(skipped.0)),
        Err(Err(panic)) => resume_unwind(panic),
    }
}

/// Makes every wait of a socket end before the patience of whoever runs the tests.
pub fn impatient(options: &mut Options) {
    (options.send_timeout, options.receive_timeout) = (Some(PATIENCE), Some(PATIENCE));
    (options.linger, options.reconnect) =
        (Some(Duration::from_secs(1)), Some(Duration::from_millis(10)));
    // A handshake that stalls must fail its case, and not pass at the second attempt.
    options.handshake_timeout = None;
}

/// A socket in a context of its own.
pub fn socket<R: Fixed>(configure: impl FnOnce(&mut Options)) -> Socket<R> {
    let mut socket = Socket::new(&Context::new().unwrap()).unwrap();
    socket.configure(impatient).unwrap();
    socket.configure(configure).unwrap();
    socket
}

/// Binds where another socket was. A case that runs alongside may have the port for a moment.
pub fn bind_again<R: Fixed>(socket: &mut Socket<R>, endpoint: &str) {
    eventually("the endpoint is free", || match socket.bind(endpoint) {
        Err(Error::System { errno: libc::EADDRINUSE, .. }) => false,
        bound => bound.map(|_| true).unwrap(),
    });
}

pub fn marks(mark: usize) -> impl Fn(&mut Options) {
    move |options| (options.send_mark, options.receive_mark) = (mark, mark)
}

/// A message that says its number, and whose every byte depends on it.
pub fn numbered(number: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number as u64).fill(&mut bytes);
    bytes.iter_mut().zip(number.to_le_bytes()).for_each(|(byte, digit)| *byte = digit);
    bytes
}

pub fn number_of(message: &[u8]) -> usize {
    let number = usize::from_le_bytes(*message.first_chunk().unwrap());
    assert!(message == numbered(number, message.len()), "message {number} is damaged");
    number
}

/// What arrives until nothing has for a while.
pub fn drain(socket: &mut Socket) -> Vec<Message> {
    socket.configure(|options| options.receive_timeout = Some(SETTLE)).unwrap();
    let parts = std::iter::from_fn(|| {
        socket.recv().inspect_err(|it| assert_eq!(*it, Error::NotReady)).ok()
    });
    let parts = parts.collect();
    socket.configure(|options| options.receive_timeout = Some(PATIENCE)).unwrap();
    parts
}

/// Sends numbered messages until there has been no room for a while, and says how many.
pub fn fill(socket: &mut Socket, len: usize) -> usize {
    socket.configure(|options| options.send_timeout = Some(SETTLE)).unwrap();
    let count = (0..)
        .take_while(|&number| socket.send_with(numbered(number, len), Flags::empty()).is_ok())
        .count();
    socket.configure(|options| options.send_timeout = Some(PATIENCE)).unwrap();
    count
}

/// Skips events up to the one that `pick` takes.
pub fn next_event<T>(monitor: &mut Monitor, mut pick: impl FnMut(Happened) -> Option<T>) -> T {
    std::iter::from_fn(|| monitor.next_timeout(PATIENCE))
        .find_map(|event| pick(event.what))
        .expect("it never happened")
}

/// Waits until messages can flow on a new connection, and says what became of the move.
pub fn opened(monitor: &mut Monitor) -> Happened {
    next_event(monitor, |what| {
        matches!(what, Happened::Moved(_) | Happened::Stayed(_)).then_some(what)
    })
}

pub fn eventually(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "it never came to be that {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
