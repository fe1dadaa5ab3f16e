//! `farlane auth`, the places where a credential is found, and SIGHUP.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use farlane::store::{ErrorKind, Volume};
use rustix::process::Signal;

use crate::harness::*;

cases![
    two_hosts_need_one_file,
    credentials_are_issued_listed_and_revoked,
    changes_at_once_are_all_kept,
    a_revocation_outlasts_a_failed_read_and_an_old_copy,
    a_bridge_to_this_hosts_node_lends_nothing,
    it_is_found_in_every_place,
    a_read_only_secret_mount_works_and_is_followed,
    no_secret_is_ever_shown,
    sighup_reloads_the_settings,
    the_first_format_still_opens,
];

fn two_hosts_need_one_file() {
    need("unshare --net ip link add one type veth peer name two");
    fs::write("image", pattern(1, 3 * MIB)).unwrap();
    sh("farlane auth new cluster && farlane auth new other");
    sh("farlane auth issue alice --auth cluster --volume disk:ro");
    let mut node =
        Running::start("unshare --net farlane serve --json --listen 0.0.0.0:7460 --auth cluster");
    node.address();
    let pid = node.child.id();
    let apart = |line: &str| {
        format!(
            "FARLANE_RUNTIME_DIR=$PWD/elsewhere FARLANE_LANE=tcp unshare --net sh -ec '
            nsenter -t {pid} -n ip link delete near 2>/dev/null || true
            ip link add far type veth peer name near netns {pid}
            nsenter -t {pid} -n sh -ec \"ip address add 192.0.2.1/24 dev near; ip link set near up\"
            ip address add 192.0.2.2/24 dev far; ip link set far up; {line}'"
        )
    };
    let disk = "far://192.0.2.1/disk";
    sh(&apart(&format!(
        "farlane cp image {disk} --auth cluster; farlane cp {disk} copy --auth alice.credential"
    )));
    sh("cmp image copy");
    fails(&apart(&format!("farlane cp -f image {disk} --auth alice.credential")), 1, "read-only");
    sh("farlane auth revoke alice --auth cluster");
    for (how, words) in [
        ("", "a credential is missing"),
        (" --auth other", "wrong credential"),
        (" --auth alice.credential", "is revoked"),
        ("?insecure", "plain text met TLS"),
    ] {
        fails(&apart(&format!("farlane volume list 192.0.2.1{how}")), 1, words);
    }
    node.logs("refused a peer at 192.0.2.2: wrong credential");
}

fn credentials_are_issued_listed_and_revoked() {
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    sh("farlane auth new real && ln -s real owner");
    assert_eq!(mode("real"), 0o600);
    sh("chmod 640 real");
    let issue =
        |flags| results(&format!("farlane auth issue --json --auth owner {flags}")).remove(0);
    let first = issue("alice --volume 'a b*' --volume models:ro --region inbox");
    let second = issue("alice --volume x -o second");
    issue("bob --serve '*'");
    assert_eq!((mode("real"), mode("alice.credential")), (0o640, 0o600));
    assert!(fs::symlink_metadata("owner").unwrap().is_symlink());

    let states = |file| -> Vec<_> {
        results(&format!("farlane auth list --json --auth {file}"))
            .iter()
            .map(|it| it["state"].clone())
            .collect()
    };
    sh(&format!("farlane auth revoke --auth owner {}", second["id"]));
    assert_eq!(states("owner"), ["own", "issued", "revoked", "issued"]);
    sh("farlane auth revoke --auth owner alice");
    assert_eq!(states("owner"), ["own", "revoked", "revoked", "issued"]);
    sh(&format!("farlane auth revoke --auth bob.credential {}", first["id"]));
    assert_eq!(states("bob.credential"), ["own", "revoked"]);
    assert_says(
        sh("farlane auth list --auth owner"),
        "volume a b*, volume models read-only, region inbox",
    );

    let (before, own) =
        (fs::read("real").unwrap(), &results("farlane auth list --json --auth owner")[0]["id"]);
    for (line, status, words) in [
        ("new real", 1, "replaces nothing"),
        ("issue alice --volume x", 1, "replaces nothing"),
        ("issue carol", 2, "--volume"),
        ("issue carol --volume 'a*b'", 2, "single *"),
        ("issue carol --serve a:ro", 2, "drop :ro"),
        ("issue ../carol --volume x", 1, "cannot name a tenant"),
        ("issue carol --volume x -o missing/file", 1, "cannot write"),
        ("issue carol $(seq -f '--volume=%g' 1000)", 1, "limit of 8192"),
        ("revoke carol", 1, "issued none"),
        (&format!("revoke {own}"), 1, "cannot revoke itself"),
    ] {
        fails(&format!("farlane --auth owner auth {line}"), status, words);
    }
    fails("farlane auth issue carol --volume x --auth bob.credential", 1, "cannot issue");
    fails("farlane auth list", 1, "there is no credential");
    assert!(fs::read("real").unwrap() == before);
}

fn a_revocation_outlasts_a_failed_read_and_an_old_copy() {
    sh("farlane auth new owner && farlane auth issue eve --volume x --auth owner && cp owner old");
    let mut node = Running::start("farlane serve --json --listen 127.0.0.1:0 --auth owner");
    let list = format!("farlane volume list '{}?lane=tcp' --auth eve.credential", node.address());
    sh(&list);
    let limit = |files| sh(&format!("prlimit --pid {} --nofile={files}:", node.child.id()));
    limit(3);
    sh("farlane auth revoke eve --auth owner");
    node.logs("Too many open files");
    limit(1024);
    fails(&list, 1, "is revoked");
    sh("mv old owner");
    fails(&list, 1, "is revoked");
    node.logs("lacks revocations");
}

fn a_bridge_to_this_hosts_node_lends_nothing() {
    sh("farlane auth new owner && farlane auth issue dpu --volume '*' --auth owner");
    sh("farlane auth issue bob --volume 'bob-*' --auth owner");
    let _servers = [
        "farlane serve --json --auth owner",
        "farlane store bridge --report json --storage-server far:/// --command-channel-name dpu --auth dpu.credential",
    ]
    .map(|line| {
        let mut server = Running::start(line);
        server.address();
        server
    });
    let create = |name, auth| {
        format!("farlane volume create 'far:///{name}?via=dpu' --size 1M --auth {auth}")
    };
    sh(&create("bob-1", "bob.credential"));
    fails(&create("alice-1", "bob.credential"), 1, "tenant bob has no permit");
    fails(&create("alice-1", "none"), 1, "does not lend");
}

fn changes_at_once_are_all_kept() {
    sh("farlane auth new owner");
    sh("for n in $(seq 12); do farlane auth issue t$n --volume x --auth owner & done; wait");
    assert_eq!(results("farlane auth list --json --auth owner").len(), 13);
}

fn it_is_found_in_every_place() {
    let usual = "env -u FARLANE_AUTH XDG_CONFIG_HOME=$PWD/config";
    sh(&format!(
        "{usual} farlane auth new && cp config/farlane/credential copy && farlane auth new other"
    ));
    let mut node = Running::start(&format!("{usual} farlane serve --json --listen 127.0.0.1:0"));
    let list = format!("farlane volume list {}", node.address());
    for line in [
        format!("{usual} {list}"),
        format!("FARLANE_AUTH=copy {list}"),
        format!("FARLANE_AUTH=\"$(cat copy)\" {list}"),
        format!("FARLANE_AUTH=\"$(echo $(cat copy))\" {list}"),
        format!("FARLANE_AUTH=other {list} --auth copy"),
        format!("{list}?auth=copy --auth other"),
        format!("cat copy | {list} --auth /dev/stdin"),
    ] {
        sh(&line);
    }
    fails(&format!("{usual} {list} --auth none"), 1, "a credential is missing");
    fails(&format!("{list} --auth missing"), 1, "No such file");
    sh(&format!(
        "farlane store initiator --auth copy --operation read --run-limit-operation-count 10 --storage-server {}",
        list.rsplit(' ').next().unwrap()
    ));
}

/// Kubernetes keeps each version of a secret in a directory, and swaps a link to it.
fn a_read_only_secret_mount_works_and_is_followed() {
    let mounted = "unshare --mount sh -ec 'mount --bind secret mount; mount -o remount,bind,ro mount; exec \"$@\"' -";
    sh("mkdir -p mount secret/..1 secret/..2 && farlane auth new owner");
    need(&format!("{mounted} true"));
    sh("farlane auth issue alice --volume '*' --auth owner && install -m 444 owner secret/..1/key");
    sh("ln -s ..1 secret/..data && ln -s ..data/key secret/key");
    let mut node = Running::start(&format!(
        "{mounted} farlane serve --json --listen 127.0.0.1:0 --auth mount/key"
    ));
    let disk = format!("{}disk?auth=alice.credential", node.address());
    sh(&format!("farlane volume create '{disk}' --size 1M"));
    let _volume = Volume::open(&disk, &options()).unwrap();
    fails(
        &format!("{mounted} farlane auth revoke alice --auth mount/key"),
        1,
        "nothing was changed",
    );

    sh("farlane auth revoke alice --auth owner && install -m 444 owner secret/..2/key");
    sh("ln -s ..2 secret/..next && mv -T secret/..next secret/..data && rm -r secret/..1");
    node.logs("ended the connection of tenant alice");
}

fn no_secret_is_ever_shown() {
    sh("farlane auth new owner");
    let text = fs::read_to_string("owner").unwrap();
    let mut node = Running::start(
        "env FARLANE_AUTH=\"$(cat owner)\" farlane serve -v --json --listen 127.0.0.1:0",
    );
    let address = node.address();
    let mut shown = node.proc_file("cmdline");
    for line in [
        "farlane volume list -v ADDRESS --auth owner",
        "farlane auth list --auth owner; farlane auth list --json --auth owner; farlane doctor --auth owner",
        "farlane volume list --auth \"$(cat owner)\"",
        "farlane volume list --auth \"$(grep ^key owner)\"",
        "farlane cp \"far:///disk?auth=$(cat owner)\" copy",
        "FARLANE_AUTH=\"$(tail -n +2 owner)\" farlane volume list",
        "FARLANE_AUTH=\"$(sed 's/^key /key/' owner)\" farlane volume list",
        "FARLANE_AUTH=\"$(cat owner)\" farlane auth revoke alice",
        "farlane serve --config owner",
        "farlane store target --json owner",
    ] {
        let output = shell(&line.replace("ADDRESS", &address)).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(!said.is_empty(), "{line}");
        shown += &said;
    }
    shown += &node.log();
    // The start of every key is the same.
    for key in text.lines().filter_map(|line| Some(&line.split_once("key ")?.1[52..64])) {
        assert!(!shown.contains(key), "{shown}");
    }
}

fn sighup_reloads_the_settings() {
    let settings = |text: &str| fs::write("node.toml", format!("auth = 'owner'\n{text}")).unwrap();
    let names = || -> Vec<_> {
        results("farlane volume list --json").iter().map(|it| it["name"].clone()).collect()
    };
    sh("farlane auth new owner && truncate -s 1M one two");
    settings("memory-limit = '1M'\n[[file]]\npath = 'one'");
    let mut node = Running::start(
        "env -u FARLANE_AUTH farlane serve --json --config node.toml --listen 127.0.0.1:0",
    );
    let list = format!("farlane volume list {} --auth kept", node.address());
    let reload = |words| {
        let before = node.log().len();
        node.signal(Signal::HUP);
        eventually(words, || node.log()[before..].contains(words));
    };
    sh("cp owner kept && sed -i '4s/ /x /' owner");
    reload("line 4");
    sh(&format!("{list} && cp kept owner"));

    settings("memory-limit = '8M'\npoll = maybe");
    reload("line 3");
    settings("memory-limit = '8M'\n[[file]]\npath = 'two'\n[[file]]\npath = 'missing'");
    reload("the old settings stay in force: cannot open");
    let mut open = Volume::open("far:///one", &options()).unwrap();
    settings(
        "memory-limit = '8M'\ncache = 'off'\n[[file]]\npath = 'one'\nwritable = true\n[[file]]\npath = 'two'",
    );
    reload("is open in 1 queues");
    assert_eq!(
        (names(), kind(open.write_at(0, &[1; 512]))),
        (vec!["one".into()], ErrorKind::ReadOnly)
    );
    fails("farlane volume create scratch --memory --size 4M", 1, "over their limit");

    drop(open);
    eventually("it was closed", || results("farlane volume list --json")[0]["queues"] == 0);
    reload("the change to cache takes effect only when");
    assert_eq!(names(), ["one", "two"]);
    Volume::open("far:///one", &options()).unwrap().write_at(0, &[1; 512]).unwrap();
    sh("farlane volume create scratch --memory --size 4M");
    node.stop();
}

/// The files in `formats` were written by version 1, and guard nothing.
fn the_first_format_still_opens() {
    fs::write("owner", include_str!("formats/owner-1.credential")).unwrap();
    fs::write("alice", include_str!("formats/alice-1.credential")).unwrap();
    let mut node = Running::start("farlane serve --json --listen 127.0.0.1:0 --auth owner");
    let create = format!("farlane volume create --size 1M --node {}", node.address());
    sh(&format!("{create} --auth alice alice-1"));
    fails(&format!("{create} --auth alice models"), 1, "read-only");
    sh(&format!(
        "farlane auth issue carol --volume c --auth owner && {create} --auth carol.credential c"
    ));
    assert_eq!(results("farlane auth list --json --auth owner")[2]["state"], "revoked");
}
