//! `farlane cc` and `farlane c++`: clang, with the pass and the pool's library.

mod kit;

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, bail};

use crate::Misuse;
use kit::Kit;

/// The end of a name that the pass gives to its copy of a template.
const MARK: &str = "instrumented_by_farlane";
const REPORT: &str = "--farlane-report";

/// With one of these, clang links no program.
const STOPS: [&str; 8] = ["-c", "-S", "-E", "-M", "-MM", "-fsyntax-only", "-r", "--precompile"];

const REFUSED: [(&str, &str); 7] = [
    ("-static", "the pool's library is shared"),
    ("-static-pie", "the pool's library is shared"),
    ("-static-libstdc++", "parts of libstdc++ are replaced, which takes the shared one"),
    ("-stdlib=libc++", "only libstdc++'s compiled parts are replaced"),
    ("-D_GLIBCXX_USE_CXX11_ABI=0", "only the present std::string is replaced"),
    ("-no-pie", "low addresses cannot be told from numbers"),
    ("-m32", "a reference has 64 bits"),
];

const USAGE: &str = "\
usage: farlane cc|c++ [--farlane-report] CLANG_ARGUMENTS...

Compiles and links as clang 19 does, so that pointers stored in a pool hold at any address.
<farlane/pool.h> and its library are found with no flags. Build every library that keeps its
data in the pool this way too:

  make CC='farlane cc' CXX='farlane c++'
  CC='farlane cc' CXX='farlane c++' cmake -B build

  --farlane-report     say how many checks each file has, and how many were proved needless
  FARLANE_CLANG        the clang 19 to run [default: clang-19]
  FARLANE_LIBRARY_DIR  where the pass and the library are [default: beside farlane, else ../lib]";

pub struct Call {
    is_cxx: bool,
    arguments: Vec<OsString>,
}

impl Call {
    /// `farlane-cc` and `farlane-c++` are for build tools that take one word.
    pub fn of(mut words: impl Iterator<Item = OsString>) -> Option<Self> {
        let program = Path::new(&words.next()?).file_name()?.to_string_lossy().into_owned();
        let command = match program.strip_prefix("farlane-") {
            Some(command @ ("cc" | "c++")) => command.into(),
            _ => words.next().filter(|word| word == "cc" || word == "c++")?,
        };
        Some(Self { is_cxx: command == "c++", arguments: words.collect() })
    }

    fn has(&self, flag: &str) -> bool {
        self.arguments.iter().any(|word| word == flag)
    }

    /// Without an input, as for `-v`, a library would be taken for one.
    fn links(&self) -> bool {
        let is_input = |word: &OsString| word == "-" || !word.as_encoded_bytes().starts_with(b"-");
        let is_header = |word: &OsString| word.as_encoded_bytes().ends_with(b"-header");
        self.arguments.iter().any(is_input)
            && !self.arguments.iter().any(is_header)
            && !STOPS.iter().any(|flag| self.has(flag))
    }

    pub fn run(self) -> Result<()> {
        if self.arguments.is_empty() || self.has("--help") || self.has("-h") {
            return Ok(writeln!(io::stdout(), "{USAGE}")?);
        }
        if let Some((flag, why)) = REFUSED.iter().find(|(flag, _)| self.has(flag)) {
            bail!(Misuse(format!("leave out {flag}: {why}")));
        }
        let kit = Kit::find()?;
        let mut clang = kit.clang(self.is_cxx);
        clang.args(self.arguments.iter().filter(|word| *word != REPORT));
        clang.envs(self.has(REPORT).then_some(("FARLANE_CC_REPORT", "1")));
        if self.links() {
            clang.args(["-x", "none"]).stderr(Stdio::piped());
            if self.is_cxx || self.has("-lstdc++") {
                clang.arg(kit.libstdcxx()?);
            }
            // Its `malloc` is needed whether or not a call is seen.
            clang.args(["-Wl,--push-state,--no-as-needed".as_ref(), kit.library.as_os_str()]);
            let directory = kit.library.parent().expect("it is a file").as_os_str();
            clang
                .args(["-Wl,--pop-state", "-Xlinker", "-rpath", "-Xlinker"].map(OsStr::new))
                .arg(directory);
            // A library must not be given the program's copies of templates, which may lack checks.
            clang.args(self.has("-shared").then_some("-Wl,-Bsymbolic-functions"));
        }
        let mut child = clang.spawn().map_err(|error| kit.explain(error))?;
        let has_lost_a_copy = child.stderr.take().map(relay).transpose()? == Some(true);
        let status = child.wait().context("cannot wait for clang")?;
        if has_lost_a_copy && !status.success() {
            bail!(
                "a file that was not built with `farlane c++` has its own copy of a template or an \
                 inline function, named above, and the linker chose that one. It would leave raw \
                 pointers in a pool; build that file with `farlane c++` too"
            );
        }
        std::process::exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
    }
}

/// Passes on what the linker says, and tells whether it missed one of the pass's names.
fn relay(said: impl io::Read) -> io::Result<bool> {
    let mut has_mark = false;
    for line in BufReader::new(said).split(b'\n') {
        let line = line?;
        has_mark |= String::from_utf8_lossy(&line).contains(MARK);
        match io::stderr().write_all(&[&line, &b"\n"[..]].concat()) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => return Err(error),
            _ => {}
        }
    }
    Ok(has_mark)
}
