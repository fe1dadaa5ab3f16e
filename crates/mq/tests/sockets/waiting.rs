//! Timeouts, polling, other event loops, proxies and shutting down.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use farlane_mq::{
    Context, Dealer, Error, Flags, Happened, Item, Message, Proxy, Pull, Push, Ready,
};
use farlane_mq::{Rep, Req, Router, poll};

use crate::harness::*;

cases! {
    Farlane: a_poll_waits_for_sockets_and_descriptors, another_event_loop_can_do_the_waiting;
    Tcp: a_proxy_passes_requests_and_obeys, a_monitor_tells_a_connections_story;
    Once: a_timeout_runs_out, a_shutdown_ends_every_wait;
}

fn a_poll_waits_for_sockets_and_descriptors(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(|_| {});
    let (mut quiet, mut push): (Pull, Push) = (socket(|_| {}), way.connected(&endpoint, |_| {}));
    let (near, mut far) = UnixStream::pair().unwrap();
    let mut look = |pull: &mut Pull, timeout| {
        let mut items = [
            Item::socket(&mut quiet, Ready::all()),
            Item::socket(pull, Ready::all()),
            Item::descriptor(near.as_fd(), Ready::READ),
        ];
        (poll(&mut items, Some(timeout)).unwrap(), items.map(|item| item.ready() == Ready::READ))
    };
    assert_eq!(look(&mut pull, SETTLE), (0, [false; 3]));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(SETTLE);
            push.send("wake up").unwrap();
        });
        assert_eq!(look(&mut pull, PATIENCE), (1, [false, true, false]));
    });
    far.write_all(b"x").unwrap();
    assert_eq!(look(&mut pull, Duration::ZERO), (2, [false, true, true]));
    assert_eq!(pull.recv().unwrap(), "wake up");
    assert_eq!(look(&mut pull, PATIENCE), (1, [false, false, true]));
}

fn another_event_loop_can_do_the_waiting(way: &Way) {
    let (mut pull, endpoint): (Pull, _) = way.bound(marks(2));
    let mut push: Push = way.connected(&endpoint, marks(2));
    fn persist(
        socket: &mut farlane_mq::Socket,
        mut call: impl FnMut(&mut farlane_mq::Socket) -> farlane_mq::Result<()>,
    ) {
        let descriptor = socket.descriptor().unwrap().try_clone_to_owned().unwrap();
        while let Err(error) = call(socket) {
            assert_eq!(error, Error::NotReady);
            assert_eq!(
                poll(&mut [Item::descriptor(descriptor.as_fd(), Ready::READ)], Some(PATIENCE)),
                Ok(1)
            );
        }
    }
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..300 {
                std::thread::sleep(Duration::from_micros(number as u64 % 30 * 100));
                persist(push.as_any(), |socket| {
                    socket.send_with(numbered(number, 8), Flags::DONT_WAIT)
                });
            }
        });
        for number in 0..300 {
            std::thread::sleep(Duration::from_micros(number as u64 % 23 * 100));
            let mut part = Message::new();
            persist(pull.as_any(), |socket| socket.recv_into(&mut part, Flags::DONT_WAIT));
            assert_eq!(number_of(&part), number);
        }
    });
}

fn a_proxy_passes_requests_and_obeys(way: &Way) {
    let ((mut front, clients), (mut back, workers)): ((Router, _), (Dealer, _)) =
        (way.bound(|_| {}), way.bound(|_| {}));
    let ((mut control, orders), (mut capture, copies)): ((Rep, _), (Push, _)) =
        (way.bound(|_| {}), way.bound(|_| {}));
    let (mut client, mut worker): (Req, Rep) =
        (way.connected(&clients, |_| {}), way.connected(&workers, |_| {}));
    let (mut operator, mut spy): (Req, Pull) =
        (way.connected(&orders, |_| {}), way.connected(&copies, |_| {}));
    let mut order = |command| operator.send(command).and_then(|()| operator.recv_parts()).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            Proxy::new(&mut front, &mut back)
                .capture(&mut capture)
                .control(&mut control)
                .run()
                .unwrap()
        });
        order("PAUSE");
        client.send("ping").unwrap();
        assert_eq!(drain(worker.as_any()).len(), 0);
        order("RESUME");
        assert_eq!(worker.recv().unwrap(), "ping");
        worker.send("pong!").unwrap();
        assert_eq!(client.recv().unwrap(), "pong!");
        assert_eq!([(); 2].map(|()| spy.recv_parts().unwrap().swap_remove(2)), ["ping", "pong!"]);
        let numbers: Vec<_> = order("STATISTICS")
            .iter()
            .map(|it| u64::from_ne_bytes(it[..].try_into().unwrap()))
            .collect();
        assert_eq!(numbers, [1, 9, 1, 10, 1, 10, 1, 9]);
        order("TERMINATE");
    });
}

fn a_monitor_tells_a_connections_story(way: &Way) {
    let (mut pull, mut push): (Pull, Push) = (way.socket(true, |_| {}), way.socket(false, |_| {}));
    let (mut server, client) = (pull.monitor().unwrap(), push.monitor().unwrap());
    let endpoint = way.bind(&mut pull);
    push.connect(&endpoint).unwrap();
    push.send("hello").and_then(|()| pull.recv()).unwrap();
    drop(push);
    let lane = way
        .plan
        .lane
        .map_or(Happened::Stayed("the move is turned off here".into()), Happened::Moved);
    let told: Vec<_> = client.map(|event| event.what).collect();
    assert_eq!(
        told,
        [Happened::ConnectDelayed, Happened::Connected, Happened::HandshakeSucceeded, lane.clone()]
    );
    for what in [Happened::Listening, Happened::Accepted, Happened::HandshakeSucceeded, lane] {
        assert_eq!(
            server.next().map(|event| (event.endpoint, event.what)),
            Some((endpoint.clone().into(), what))
        );
    }
    assert!(matches!(server.next().unwrap().what, Happened::Disconnected(_)));
    assert!(pull.bind(&endpoint).unwrap_err().to_string().contains("choose another"));
    drop(pull);
    assert!(
        server
            .map(|event| event.what)
            .eq([Happened::BindFailed(libc::EADDRINUSE), Happened::Closed])
    );
}

fn a_timeout_runs_out(_: &Way) {
    let mut dealer: Dealer =
        socket(|it| (it.send_timeout, it.receive_timeout) = (Some(SETTLE), Some(SETTLE)));
    let start = Instant::now();
    assert_eq!(
        (dealer.send("to nobody"), dealer.recv()),
        (Err(Error::NotReady), Err(Error::NotReady))
    );
    assert!(start.elapsed() >= SETTLE * 2);
}

fn a_shutdown_ends_every_wait(_: &Way) {
    let context = Context::new().unwrap();
    let [mut receiver, mut sender, mut polled] = [(); 3].map(|()| Dealer::new(&context).unwrap());
    let waiters = [
        std::thread::spawn(move || receiver.recv().map(drop)),
        std::thread::spawn(move || sender.send("to nobody")),
        std::thread::spawn(move || {
            poll(&mut [Item::socket(&mut polled, Ready::READ)], None).map(drop)
        }),
    ];
    std::thread::sleep(SETTLE);
    context.clone().terminate();
    waiters
        .into_iter()
        .for_each(|waiter| assert_eq!(waiter.join().unwrap(), Err(Error::Terminated)));
    assert_eq!(Dealer::new(&context).map(drop), Err(Error::Terminated));
}
