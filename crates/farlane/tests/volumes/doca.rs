//! `farlane store`, with DOCA's command lines and files.

use std::fs;

use serde_json::Value;

use crate::harness::*;

cases![
    the_three_run_every_strategy,
    validity_tests_find_wrong_data,
    json_files_give_flags,
    mistakes_are_explained,
    beyond_loopback_it_needs_insecure,
];

fn cpu() -> usize {
    rustix::thread::sched_getcpu()
}

fn target(flags: &str) -> (Running, String) {
    let mut target = Running::start(&format!("farlane store target --report json {flags}"));
    let address = target.address();
    (target, address.trim_start_matches("far://").trim_end_matches('/').into())
}

#[track_caller]
fn assert_hit_rates(threads: &[Value], count: usize) {
    assert_eq!(threads.len(), count);
    for thread in threads {
        let rate = thread["poll_hit_rate"].as_f64().unwrap();
        assert!(thread["hits"].as_u64() > Some(0) && rate > 0.0 && rate <= 100.0, "{thread}");
    }
}

fn the_three_run_every_strategy() {
    let cpus = format!("--cpu {0} --cpu {0}", cpu());
    let (mut target, server) =
        target(&format!("-d lo --listen-port 0 {cpus} -l 60 --sdk-log-level 10"));
    let mut bridge = Running::start(&format!(
        "farlane store bridge --report json -d lo -r 3b:00.0 --storage-server {server} {cpus}"
    ));
    bridge.address();
    for (flags, operations, verified) in [
        ("--operation read --run-limit-operation-count 1001 --batch-size 3", 1001, 0),
        (
            "--operation write --run-limit-operation-count 1001 --per-cpu-buffer-count 7 --buffer-size 512 --validate-writes",
            1001,
            1001,
        ),
        ("--execution-strategy write_throughput_test --run-limit-operation-count 1", 1, 0),
        (
            "--execution-strategy read_throughput_test --run-limit-operation-count 9 --control-timeout 20",
            9,
            0,
        ),
        (
            "--execution-strategy read_write_data_validity_test --transaction-count 8 --block-count 101 --block-size 64k",
            202,
            101,
        ),
        ("--execution-strategy read_only_data_validity_test", 128, 128),
    ] {
        let report =
            results(&format!("farlane store initiator --report json -d 3b:00.0 {cpus} {flags}"));
        assert_eq!(
            (&report[0]["operations"], &report[0]["verified"]),
            (&operations.into(), &verified.into()),
            "{flags}"
        );
        let latencies =
            ["min", "p50", "p99", "max"].map(|it| report[0]["latency_us"][it].as_f64().unwrap());
        assert!(
            latencies.is_sorted()
                && latencies[0] > 0.0
                && report[0]["bandwidth"].as_f64() > Some(0.0)
        );
        assert_hit_rates(&report[1..], 2);
    }
    assert_says(sh("farlane store initiator --run-limit-operation-count 10"), "poll hit rate");
    assert_hit_rates(&bridge.stop(), 2);
    assert_hit_rates(&target.stop(), 2);
    assert!(
        target.log().contains("started") && !target.log().contains("connected"),
        "{}",
        target.log()
    );
}

fn validity_tests_find_wrong_data() {
    let mut bytes = pattern(1, MIB);
    fs::write("content", &bytes).unwrap();
    bytes[4096 * 200 + 7] ^= 1;
    fs::write("other", &bytes).unwrap();
    let (_target, server) = target("-d lo --listen-port 0 --binary-content content");
    let initiator =
        format!("farlane store initiator --storage-server {server} --execution-strategy");
    sh(&format!("{initiator} read_only_data_validity_test --storage-plain-content content"));
    fails(
        &format!("{initiator} read_only_data_validity_test --storage-plain-content other"),
        1,
        "block 200 ",
    );
    fails(&format!("{initiator} read_write_data_validity_test"), 1, "read-only");

    // A volume that initiators share keeps what the last one wrote.
    let (_target, server) = target("-d lo --listen-port 0 --block-count 64");
    let initiator =
        format!("farlane store initiator --storage-server {server} --execution-strategy");
    sh(&format!(
        "{initiator} read_only_data_validity_test && {initiator} read_write_data_validity_test"
    ));
    fails(&format!("{initiator} read_only_data_validity_test"), 1, "does not hold");
}

fn json_files_give_flags() {
    let cpu = cpu();
    let grouped = format!(
        "\u{feff}{{\r\n\t\"doca_general_flags\": {{\r\n\t\t// quiet\r\n\t\t\"log-level\": 10\r\n\t}},\r\n\
         \t\"doca_program_flags\": {{\"device\": \"lo\", \"lister-port\": 0, \"cpu\": {cpu}, \"cpu\": [{cpu}, {cpu}],}}\r\n}}"
    );
    fs::write("target.json", grouped).unwrap();
    assert_eq!(target(&format!("-j target.json --cpu {cpu}")).0.stop().len(), 1);
    let (mut target, server) = target("--json target.json");
    let flat = format!(
        r#"{{"storage-server": "{server}", "operation": "write", "validate-writes": true, "run-limit-operation-count": 50}}"#
    );
    fs::write("initiator.json", flat).unwrap();
    let initiator = "farlane store initiator -j initiator.json --report json";
    assert_eq!(results(initiator)[0]["verified"], 50);
    assert_eq!(results(&format!("{initiator} --run-limit-operation-count 60"))[0]["verified"], 60);
    assert_eq!((target.stop().len(), &*target.log()), (3, ""));
}

fn mistakes_are_explained() {
    assert_says(sh("farlane store target -v"), env!("CARGO_PKG_VERSION"));
    assert_says(sh("farlane store bridge -h"), "--storage-server");
    for (line, status, words) in [
        ("target --listen-port 0", 2, "--device"),
        ("target -d lo", 2, "--listen-port"),
        ("target -d lo --listen-port 70000", 2, "70000"),
        ("target -d mlx5_9 --listen-port 0", 1, "lo"),
        ("target -d lo --listen-port 0 -l 55", 2, "10, 20"),
        ("bridge", 2, "--storage-server"),
        ("initiator --buffer-size 100", 2, "multiple of 512"),
        ("initiator --operation read --execution-strategy write_throughput_test", 2, "disagree"),
        ("initiator --control-timeout 0.01", 1, "storage_zero_copy_comch"),
    ] {
        fails(&format!("farlane store {line}"), status, words);
    }
    for (text, words) in [
        ("{\n\"listen-prot\": 1}", "line 2, \"listen-prot\""),
        ("{\"listen-port\": 1,\n\n\"lister-port\": 2}", "line 3"),
        ("{\"cpu\": \"all\"}", "invalid value 'all'"),
        ("{\"insecure\": \"no\"}", "true or false"),
        ("{\"device\": ", "line 1"),
        ("[]", "doca_program_flags"),
        (&"[".repeat(100_000), "nests"),
    ] {
        fs::write("flags.json", text).unwrap();
        fails("farlane store target -j flags.json", 2, words);
    }
}

fn beyond_loopback_it_needs_insecure() {
    need("unshare --net ip link add one type veth peer name two");
    let apart = "unshare --net sh -c 'ip link add one type veth peer name two && ip address add 192.0.2.1/24 dev one && ip link set one up && exec farlane store target -d one --listen-port 12345 --report json";
    fails(&format!("{apart}'"), 1, "insecure");
    assert_eq!(
        Running::start(&format!("{apart} --insecure'")).address(),
        "far://192.0.2.1:12345/?insecure"
    );
}
