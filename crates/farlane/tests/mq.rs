//! `farlane mq`, as a script uses it.

use std::process::Command;

/// Runs a shell script in an empty directory, and gives what it printed.
fn sh(script: &str) -> String {
    let place = tempfile::tempdir().unwrap();
    let bin = std::path::Path::new(env!("CARGO_BIN_EXE_farlane")).parent().unwrap();
    let output = Command::new("timeout")
        .args(["60", "sh", "-ec", &format!("PATH=\"$0:$PATH\"\n{script}"), bin.to_str().unwrap()])
        .current_dir(place.path())
        .envs([("FARLANE_RUNTIME_DIR", place.path().to_str().unwrap()), ("FARLANE_AUTH", "none")])
        .env_remove("FARLANE_LANE")
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

#[test]
fn a_pipeline_carries_every_line_whichever_starts_first() {
    sh("seq 100000 >lines
        farlane mq push --connect ipc://jobs <lines &
        farlane mq pull --bind ipc://jobs --count 100000 | cmp - lines
        wait $!");
}

#[test]
fn lines_read_the_same_however_they_were_saved() {
    let printed =
        sh(r"printf '\357\273\277one\r\n\r\ntwo\nlast' | farlane mq push --bind far:///jobs &
        farlane mq pull --connect far:///jobs --count 4 --json");
    assert_eq!(
        printed,
        ["one", "", "two", "last"].map(|it| format!("{{\"parts\":[\"{it}\"]}}\n")).concat()
    );
}

#[test]
fn a_publisher_waits_for_its_subscribers() {
    let printed = sh(r"printf 'a1\nb1\na2\n' | farlane mq pub --bind ipc://news --subscribers 2 &
        farlane mq sub --connect ipc://news --topic b --count 1 >other &
        farlane mq sub --connect ipc://news --topic a --count 2
        wait $!; cat other");
    assert_eq!(printed, "a1\na2\nb1\n");
}

#[test]
fn requests_pass_a_proxy_and_are_answered_by_lines_and_then_by_themselves() {
    let printed = sh(r"farlane mq proxy --bind ipc://front --connect ipc://back & proxy=$!
        echo first | farlane mq rep --bind ipc://back >requests & server=$!
        printf 'one\ntwo\n' | farlane mq req --connect ipc://front
        kill $proxy $server; wait $proxy; wait $server; cat requests; ls");
    assert_eq!(printed, "first\ntwo\none\ntwo\nrequests\n");
}

#[test]
fn a_worker_that_is_stopped_loses_no_job() {
    sh("mkfifo input; seq 200000 >lines
        farlane mq push --bind ipc://jobs <input & sender=$!
        farlane mq pull --connect ipc://jobs >first & first=$!
        exec 3>input; head -100000 lines >&3
        until [ -s first ]; do sleep 0.01; done
        tail -100000 lines >&3 & exec 3>&-
        kill $first; wait $first
        farlane mq pull --connect ipc://jobs --count $((200000 - $(wc -l <first))) >second
        wait $sender; cat first second | cmp - lines");
}

#[test]
fn a_sender_outwaits_a_worker_that_takes_only_some() {
    let printed =
        sh("seq 5000 | farlane mq push --bind ipc://jobs --timeout 1s 2>error & sender=$!
        farlane mq pull --connect ipc://jobs --count 1
        wait $sender || grep -c 'no peer was ready' error");
    assert_eq!(printed, "1\n1\n");
}

#[test]
fn mistakes_and_lost_lines_are_reported() {
    let printed = sh("exec 2>&1
        farlane mq pull --bind localhost:5555 || echo $?
        farlane mq proxy --bind ipc://front || echo $?
        farlane mq pull --bind ipc://jobs --timeout 50ms || echo $?
        echo job | farlane mq push --connect ipc://nobody --timeout 50ms || echo $?");
    let lines: Vec<_> = printed.lines().collect();
    let expected = [
        "write tcp://HOST:PORT",
        "2",
        "two endpoints",
        "2",
        "within 50ms",
        "1",
        "lines are lost",
        "1",
    ];
    assert!(
        lines.len() == 8 && lines.iter().zip(expected).all(|(line, part)| line.contains(part)),
        "{printed}"
    );
}
