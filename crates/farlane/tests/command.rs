//! The command, as a user runs it.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

/// A working directory with the file `data` and a runtime directory of its own.
struct Place {
    root: tempfile::TempDir,
    bytes: Vec<u8>,
}

/// A command in the background, killed on drop.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Running {
    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Place {
    fn new(len: usize) -> Self {
        let mut place = Self { root: tempfile::tempdir().unwrap(), bytes: vec![0; len] };
        fastrand::Rng::with_seed(1).fill(&mut place.bytes);
        fs::create_dir(place.path("")).unwrap();
        fs::write(place.path("data"), &place.bytes).unwrap();
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("work").join(name)
    }

    fn names(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(directory)).unwrap();
        let mut names: Vec<_> =
            entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// A shell command, in which `farlane` is the one that was built.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", &line.replace("farlane ", r#"exec "$0" "#), env!("CARGO_BIN_EXE_farlane")])
            .current_dir(self.path(""))
            .env("FARLANE_AUTH", "none")
            .env("FARLANE_RUNTIME_DIR", self.path("../run"))
            .env_remove("FARLANE_LANE");
        command
    }

    fn start(&self, line: &str) -> Running {
        Running(self.command(line).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap())
    }

    #[track_caller]
    fn run(&self, line: &str, status: i32) -> Output {
        let output = self.command(line).output().unwrap();
        assert_eq!(
            output.status.code(),
            Some(status),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        output
    }

    #[track_caller]
    fn results(&self, line: &str) -> Vec<Value> {
        let text = String::from_utf8(self.run(line, 0).stdout).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    fn fails(&self, line: &str, status: i32, words: &str) {
        let text = String::from_utf8(self.run(line, status).stderr).unwrap();
        assert!(text.contains(words), "{text:?} does not say {words:?}");
    }

    /// Shares `data`, and gives its address on the network.
    fn share(&self) -> (Running, String) {
        let (mut owner, mut line) =
            (self.start("farlane share data --json --listen 127.0.0.1:0"), String::new());
        BufReader::new(owner.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        let shared: Value = serde_json::from_str(&line).unwrap();
        (owner, shared["address"].as_str().unwrap().into())
    }
}

const LANES: [&str; 2] = ["shm", "tcp"];
const LEN: usize = (20 << 20) + 5;

#[test]
fn a_shared_file_is_copied_on_each_lane() {
    for len in [0, 1, LEN] {
        let place = Place::new(len);
        let (mut owner, address) = place.share();
        for (source, lane) in [("far:///data", "shm"), (&format!("{address}?lane=tcp"), "tcp")] {
            let copied = &place.results(&format!("farlane cp --json '{source}' copy"))[0];
            assert_eq!((&copied["lane"], &copied["bytes"]), (&lane.into(), &len.into()));
            assert!(fs::read(place.path("copy")).unwrap() == place.bytes);
            assert!(place.run(&format!("farlane cp '{source}' -"), 0).stdout == place.bytes);
            fs::write(place.path("copy"), "to be replaced").unwrap();
        }
        owner.signal(Signal::TERM);
        assert!(owner.0.wait().unwrap().success());
        assert_eq!(place.names("../run"), [""; 0]);
    }
}

#[test]
fn a_file_is_copied_into_a_writable_region() {
    let (place, domain) = (Place::new(LEN), farlane::Domain::new().unwrap());
    let region = domain.allocate(LEN + 1, farlane::Rights::REMOTE_WRITE).unwrap();
    let mut inbox = domain.publish("far://127.0.0.1:0/inbox", &region).unwrap();
    place.run(&format!("farlane cp data {}", inbox.address()), 0);
    assert_eq!(inbox.wait().unwrap().value, LEN as u64);
    assert!(region.to_vec(..LEN).unwrap() == place.bytes);

    // The owner closes as soon as it is told, and the input has been read from before.
    let rest = format!("{{ head -c 5 >/dev/null; farlane cp - {}; }} <data", inbox.address());
    let owner = std::thread::spawn(move || inbox.wait().unwrap().value);
    place.run(&rest, 0);
    assert!(region.to_vec(..owner.join().unwrap() as usize).unwrap() == place.bytes[5..]);
}

#[test]
fn a_killed_copy_leaves_what_was_there() {
    let place = Place::new(64 << 20);
    let (_owner, address) = place.share();
    for lane in LANES {
        let mut interrupted = 0;
        for delay in (0..10).map(|step| 1 << step) {
            fs::write(place.path("copy"), "before").unwrap();
            let copy = place.start(&format!("farlane cp '{address}?lane={lane}' copy"));
            std::thread::sleep(std::time::Duration::from_millis(delay));
            drop(copy);
            let found = fs::read(place.path("copy")).unwrap();
            assert!(found == b"before" || found == place.bytes, "a part has the copy's name");
            interrupted += usize::from(found == b"before");
        }
        assert!(interrupted > 0);
    }
}

#[test]
fn a_copy_that_cannot_finish_fails() {
    for lane in LANES {
        let place = Place::new(64 << 20);
        let (owner, address) = place.share();
        let copy = format!("farlane cp '{address}?lane={lane}'");
        place.fails(&format!("{copy} /dev/full"), 1, "No space left");
        place.fails(&format!("trap '' XFSZ; ulimit -f 80000; {copy} copy"), 1, "cannot write copy");

        let mut reader = place.start(&format!("{copy} -"));
        let mut pipe = reader.0.stdout.take().unwrap();
        pipe.read_exact(&mut [0; 100]).unwrap();
        fs::write(place.path("data"), "").unwrap();
        assert!(pipe.read_to_end(&mut Vec::new()).unwrap() < place.bytes.len() - 100);
        assert_eq!(reader.0.wait().unwrap().code(), Some(1));
        drop(owner);
        assert_eq!(place.names(""), ["data"]);
    }
}

#[test]
fn a_copy_whose_owner_dies_fails() {
    let place = Place::new(64 << 20);
    let (owner, address) = place.share();
    let mut reader = place.start(&format!("farlane cp '{address}?lane=tcp' -"));
    let mut pipe = reader.0.stdout.take().unwrap();
    pipe.read_exact(&mut [0; 100]).unwrap();
    let counted = place.results(&format!("farlane stat --json {}", owner.0.id()));
    assert!(counted[0]["lane"] == "tcp" && counted[0]["served"].as_u64() > Some(1));
    drop(owner);
    pipe.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(reader.0.wait().unwrap().code(), Some(1));
    place.share();
}

#[test]
fn mistakes_are_explained() {
    let place = Place::new(100);
    let _owner = place.share();
    for (line, status, words) in [
        ("farlane cp data copy", 2, "far://"),
        ("farlane cp far:/data copy", 2, "write far:///NAME"),
        ("farlane cp 'far:///data?lane=udp' copy", 2, "shm, "),
        ("farlane cp far:///other copy --timeout 10ms", 1, "nothing is published as far:///other"),
        ("farlane cp far:///data missing/copy", 1, "cannot write missing/copy"),
        ("farlane cp data far:///data", 1, "lacks remote write"),
        ("farlane share missing", 1, "cannot open missing"),
        ("farlane share . --name dot", 1, "only a regular file"),
        ("farlane share data", 1, "is taken"),
        ("farlane share data --name a/b", 2, "slash"),
        ("farlane share data --name b --listen 0.0.0.0:0", 1, "insecure"),
        ("farlane bench fabric --only nothing", 2, "--only"),
    ] {
        place.fails(line, status, words);
    }
    assert_eq!(place.names(""), ["data"]);
}

#[test]
fn the_demo_and_the_doctor_try_each_lane() {
    let place = Place::new(LEN);
    let (steps, findings) =
        (place.results("farlane demo --json data"), place.results("farlane doctor --json"));
    for lane in LANES {
        for service in ["fabric", "volume"] {
            let is_it = |step: &&Value| step["service"] == service && step["lane"] == lane;
            assert_eq!(steps.iter().find(is_it).unwrap()["bytes"], LEN);
        }
        assert!(
            findings.iter().any(|it| it["name"] == format!("{lane} lane") && it["works"] == true)
        );
    }
    assert!(steps.iter().any(|step| step["service"] == "lock" && step["lane"] == "shm"));
    assert!(steps.iter().any(|step| step["service"] == "pool" && step["bytes"] == LEN));
    assert_eq!(place.names("../run"), [""; 0]);
}

#[test]
fn the_doctor_says_which_lane_an_address_gets_and_why() {
    let place = Place::new(1);
    let (_owner, address) = place.share();
    let doctor = format!("farlane doctor --json {}", address.trim_end_matches("/data"));
    assert_eq!(place.results(&doctor).last().unwrap()["lane"], "shm");
    let apart = place.results(&format!("FARLANE_RUNTIME_DIR=elsewhere {doctor}")).pop().unwrap();
    assert!(apart["why_not_faster"].as_str().unwrap().contains("another runtime directory"));
}

#[test]
fn the_benchmark_prints_named_figures() {
    let figures =
        Place::new(0).results("farlane bench fabric --json --time 5ms --only _8 --only _1m");
    for lane in LANES {
        for (name, unit) in
            [("message_latency_8", "us"), ("message_rate_8", "op/s"), ("read_bandwidth_1m", "GB/s")]
        {
            let figure =
                figures.iter().find(|it| it["name"] == format!("fabric.{lane}.{name}")).unwrap();
            assert!(figure["unit"] == unit && figure["value"].as_f64() > Some(0.0));
        }
    }
}
