//! Who is admitted, and what is known of them.

use std::io::Read;

use farlane_mq::zap::{Credentials, Handler};
use farlane_mq::{Context, Failure, Happened, Keypair, Monitor, Pull, Push, Security, Violation};

use crate::harness::*;

cases! {
    Once: the_handler_says_who_gets_in_and_as_whom, a_wrong_key_or_mechanism_is_told_at_the_server,
        plain_admits_nobody_without_a_handler, curve_puts_no_plain_text_on_the_wire;
}

fn failure(monitor: &mut Monitor) -> Failure {
    next_event(monitor, |what| {
        if let Happened::HandshakeFailed(failure) = what { Some(failure) } else { None }
    })
}

fn client(endpoint: &str, security: Security, text: &str) -> (Push, Monitor) {
    let mut push: Push =
        socket(|it| (it.security, it.linger) = (security, Some(std::time::Duration::ZERO)));
    let monitor = push.monitor().unwrap();
    push.connect(endpoint).unwrap();
    push.send(text).unwrap();
    (push, monitor)
}

fn the_handler_says_who_gets_in_and_as_whom(_: &Way) {
    let [server, friend, stranger] = [(); 3].map(|()| Keypair::generate());
    let plain =
        |password: &str| Security::PlainClient { name: b"bob".into(), password: password.into() };
    let curve =
        |keys: &Keypair| Security::CurveClient { keys: keys.clone(), server: server.public };
    let known = [
        Credentials::Plain { name: b"bob".into(), password: b"right".into() },
        Credentials::Curve(friend.public),
    ];
    let context = Context::new().unwrap();
    let judge = move |request: &farlane_mq::zap::Request| {
        assert_eq!((&*request.domain, &*request.address), ("vault", "127.0.0.1"));
        known.contains(&request.credentials).then(|| b"bob".into())
    };
    let _handler = Handler::start(&context, judge).unwrap();
    for (security, admitted, refused) in [
        (Security::PlainServer, Some(plain("right")), plain("wrong")),
        (Security::CurveServer(server.clone()), Some(curve(&friend)), curve(&stranger)),
        (Security::Null, None, Security::Null),
    ] {
        let mut pull = Pull::new(&context).unwrap();
        pull.configure(impatient).unwrap();
        pull.configure(|it| (it.security, it.zap_domain) = (security, "vault".into())).unwrap();
        let (mut monitor, endpoint) =
            (pull.monitor().unwrap(), pull.bind("tcp://127.0.0.1:*").unwrap());
        let (mut outsider, mut its_monitor) = client(&endpoint, refused, "let me in");
        assert_eq!(
            [failure(&mut monitor), failure(&mut its_monitor)],
            [Failure::Denied(400), Failure::Denied(400)]
        );
        eventually("it has given up", || outsider.counts().unwrap().abandoned == 1);
        if let Some(security) = admitted {
            let _insider = client(&endpoint, security, "hello");
            let message = pull.recv().unwrap();
            let said = ["user-id", "Peer-Address", "Socket-Type"]
                .map(|name| message.origin().unwrap().property(name));
            assert_eq!(
                (&message, said),
                (&"hello".into(), [&b"bob"[..], b"127.0.0.1", b"PUSH"].map(Some))
            );
        }
    }
}

fn a_wrong_key_or_mechanism_is_told_at_the_server(way: &Way) {
    let (mut pull, endpoint): (Pull, _) =
        way.bound(|it| it.security = Security::CurveServer(Keypair::generate()));
    let misled =
        Security::CurveClient { keys: Keypair::generate(), server: Keypair::generate().public };
    for (security, violation) in
        [(Security::Null, Violation::Mechanism), (misled, Violation::Cryptographic)]
    {
        let mut monitor = pull.monitor().unwrap();
        let _client = client(&endpoint, security, "hello");
        assert_eq!(failure(&mut monitor), violation.into());
    }
    assert_eq!(drain(pull.as_any()).len(), 0);
}

fn plain_admits_nobody_without_a_handler(way: &Way) {
    let (mut pull, endpoint): (Pull, _) =
        way.bound(|options| options.security = Security::PlainServer);
    let mut monitor = pull.monitor().unwrap();
    let _client =
        client(&endpoint, Security::PlainClient { name: vec![], password: vec![] }, "hello");
    assert!(failure(&mut monitor).to_string().contains("ZAP handler"));
}

fn curve_puts_no_plain_text_on_the_wire(way: &Way) {
    let keys = Keypair::generate();
    let security = Security::CurveClient { keys: Keypair::generate(), server: keys.public };
    let (mut pull, endpoint): (Pull, _) =
        way.bound(|it| (it.security, it.moves) = (Security::CurveServer(keys), false));
    let tap = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (push, _) =
        client(&format!("tcp://{}", tap.local_addr().unwrap()), security, "the secret text");
    let (near, far) = (tap.accept().unwrap().0, Raw::connect(&endpoint).0);
    let seen = std::thread::scope(|scope| {
        scope.spawn(|| std::io::copy(&mut &far, &mut &near));
        let relay = scope.spawn(|| {
            let (mut seen, mut bytes) = (Vec::new(), [0; 1024]);
            while let Ok(count @ 1..) = (&near).read(&mut bytes) {
                std::io::Write::write_all(&mut &far, &bytes[..count]).unwrap();
                seen.extend_from_slice(&bytes[..count]);
            }
            far.shutdown(std::net::Shutdown::Both).map(|()| seen).unwrap()
        });
        assert_eq!(pull.recv().unwrap(), "the secret text");
        drop(push);
        relay.join().unwrap()
    });
    let has = |text: &[u8]| seen.windows(text.len()).any(|window| window == text);
    assert!(has(b"MESSAGE") && !has(b"secret") && !has(b"PUSH"));
}
