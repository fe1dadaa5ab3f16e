//! What a compilation needs besides the user's files.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};
use tempfile::NamedTempFile;

use crate::installed;

// These are links, which `cargo package` follows.
const HEADER: &str = include_str!("pool.h");
const LIBSTDCXX: &str = include_str!("libstdcxx.cpp");

const GET_LLVM: &str = "on Debian, run `apt-get install clang-19 llvm-19-dev`";

pub struct Kit {
    clang: OsString,
    pass: PathBuf,
    pub library: PathBuf,
    /// Where the header is, and what is built once for all programs.
    cache: PathBuf,
}

impl Kit {
    pub fn find() -> Result<Self> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let find = |name| installed::library(name, variable("FARLANE_LIBRARY_DIR").map(Into::into));
        let pass = find("libfarlane_pass.so")
            .map_err(|error| anyhow!("{error}. It takes LLVM 19: {GET_LLVM}"))?;
        // One that was built with no LLVM is empty of this.
        let (bytes, entry) = (fs::read(&pass)?, b"llvmGetPassPluginInfo");
        ensure!(
            bytes.windows(entry.len()).any(|it| it == entry),
            "{} was built without LLVM 19; {GET_LLVM}, and then build farlane again with \
             `cargo build --release --workspace` or `scripts/install`",
            pass.display()
        );
        let home = variable("HOME").map(|home| Path::new(&home).join(".cache"));
        let caches = variable("XDG_CACHE_HOME").map(PathBuf::from).or(home);
        let caches = caches.context("there is no place for a cache; set HOME or XDG_CACHE_HOME")?;
        let kit = Self {
            clang: variable("FARLANE_CLANG").unwrap_or_else(|| "clang-19".into()),
            library: find("libfarlane_pool.so")?,
            cache: caches.join(format!("farlane/cc-{:016x}", digest(HEADER))),
            pass,
        };
        kit.cached("farlane/pool.h", |draft| Ok(fs::write(draft, HEADER)?))?;
        Ok(kit)
    }

    /// The user's arguments come after these, and so can ask for more debugging information.
    pub fn clang(&self, is_cxx: bool) -> Command {
        let (mut clang, mut plugin) = (Command::new(&self.clang), OsString::from("-fpass-plugin="));
        plugin.push(&self.pass);
        clang.args(is_cxx.then_some("--driver-mode=g++")).arg("--start-no-unused-arguments");
        clang.arg(plugin).arg("-isystem").arg(&self.cache);
        clang.args(["-D__FARLANE_COMPILED__", "-gline-tables-only", "--end-no-unused-arguments"]);
        clang
    }

    pub fn explain(&self, error: io::Error) -> anyhow::Error {
        let remedy = if error.kind() == ErrorKind::NotFound { GET_LLVM } else { "mend that" };
        anyhow!(
            "cannot run {:?}: {error}; {remedy}, or name a clang 19 in FARLANE_CLANG",
            self.clang
        )
    }

    /// The object that replaces the compiled parts of libstdc++.
    pub fn libstdcxx(&self) -> Result<PathBuf> {
        let pass = fs::metadata(&self.pass)?;
        let version = digest((LIBSTDCXX, &self.clang, pass.mtime(), pass.mtime_nsec(), pass.len()));
        self.cached(&format!("libstdcxx-{version:016x}.o"), |draft| {
            let mut clang = self.clang(true);
            clang.args(["-std=gnu++20", "-O2", "-fPIC", "-c", "-xc++", "-", "-o"]).arg(draft);
            let clang = clang.env_remove("FARLANE_CC_REPORT").stdin(Stdio::piped()).spawn();
            let mut clang = clang.map_err(|error| self.explain(error))?;
            let source = format!("#line 1 \"/usr/include/libstdc++\"\n{LIBSTDCXX}");
            let given = clang.stdin.take().expect("it is piped").write_all(source.as_bytes());
            ensure!(
                clang.wait()?.success(),
                "clang failed; is libstdc++ installed, with its headers?"
            );
            Ok(given?)
        })
    }

    /// A file of the cache. Several compilations may make it at once.
    fn cached(&self, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let path = self.cache.join(name);
        let directory = path.parent().expect("it is in the cache");
        let create = || {
            fs::create_dir_all(directory)?;
            let draft = NamedTempFile::new_in(directory)?.into_temp_path();
            make(&draft)?;
            fs::File::open(&draft)?.sync_data()?;
            anyhow::Ok(draft.persist(&path)?)
        };
        if !path.exists() {
            create()
                .with_context(|| format!("cannot make {}, under XDG_CACHE_HOME", path.display()))?;
        }
        Ok(path)
    }
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
