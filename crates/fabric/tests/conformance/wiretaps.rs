//! What someone who has the network and no credential can do.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use farlane_fabric::{Address, Domain, Error, Rights, limits};
use rustix::net::{self, AddressFamily, RecvFlags, SocketType};

use crate::harness::*;

cases![
    a_capture_holds_no_payload,
    a_changed_byte_ends_the_connection_and_lands_nowhere,
    strangers_crowd_out_only_each_other,
];

const TEXT: &[u8] = b"the launch code is 0000. ";

fn a_capture_holds_no_payload(test: &Test) {
    let talker = test.role(|side| {
        loop {
            let mut remote = Domain::new().unwrap().open(&side.hear(), PATIENCE).unwrap();
            remote.write_at(0, &TEXT.repeat(400)).unwrap();
            remote.read_at(0, &mut [0; 10_000]).unwrap();
            side.say("done");
        }
    });
    enter_two_networks();
    Authority::new("owner");
    let tap = net::socket(AddressFamily::PACKET, SocketType::RAW, Some(net::eth::ALL)).unwrap();
    let (domain, mut peer) = (Domain::new().unwrap(), talker.spawn());
    let region = domain.allocate(10_000, Rights::all()).unwrap();
    // Without a credential it all shows, which proves that the tap works.
    for (option, shows) in [("insecure", true), ("auth=owner", false)] {
        let publication =
            domain.publish(&format!("far://{NEAR}:0/vault?{option}"), &region).unwrap();
        let port = publication.address().host().unwrap().1;
        peer.say(format_args!("far://{NEAR}:{port}/vault?lane=tcp&{option}"));
        peer.expect("done");
        let (mut capture, mut packet) = (Vec::<u8>::new(), vec![0; 1 << 16]);
        while let Ok((len, _)) = net::recv(&tap, &mut packet, RecvFlags::DONTWAIT) {
            capture.extend(&packet[..len]);
        }
        assert!(capture.len() > 20_000, "only {} bytes were captured", capture.len());
        for secret in [TEXT, b"vault", &region.descriptor().to_bytes()[24..40]] {
            assert_eq!(capture.windows(secret.len()).any(|it| it == secret), shows);
        }
    }
}

fn socket_address(address: &Address) -> SocketAddr {
    let (host, port) = address.host().unwrap();
    SocketAddr::new(host.parse().unwrap(), port)
}

/// Stands between one client and a listener, and passes the client's bytes through `meddle`.
fn relay_to(
    listener: SocketAddr,
    mut meddle: impl FnMut(&mut [u8]) + Send + 'static,
) -> SocketAddr {
    let door = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = door.local_addr().unwrap();
    std::thread::spawn(move || {
        let (mut client, mut onward) =
            (door.accept().unwrap().0, TcpStream::connect(listener).unwrap());
        let (mut from, mut to) = (onward.try_clone().unwrap(), client.try_clone().unwrap());
        std::thread::spawn(move || {
            let _ = std::io::copy(&mut from, &mut to);
            to.shutdown(std::net::Shutdown::Both)
        });
        let mut bytes = vec![0; 1 << 16];
        while let Ok(len @ 1..) = client.read(&mut bytes) {
            meddle(&mut bytes[..len]);
            let _ = onward.write_all(&bytes[..len]);
        }
    });
    address
}

fn a_changed_byte_ends_the_connection_and_lands_nowhere(_: &Test) {
    Authority::new("owner");
    let domain = Domain::new().unwrap();
    let region = domain.allocate(MIB, Rights::all()).unwrap();
    let publication = domain.publish("far://127.0.0.1:0?auth=owner", &region).unwrap();
    let mut passed = 0;
    let relay = relay_to(socket_address(publication.address()), move |bytes| {
        if let Some(byte) = 100_000usize.checked_sub(passed).and_then(|at| bytes.get_mut(at)) {
            *byte ^= 1;
        }
        passed += bytes.len();
    });
    let mut remote = domain.open(&format!("far://{relay}?lane=tcp&auth=owner"), PATIENCE).unwrap();
    refused!(remote.write_at(0, &vec![2; MIB]), Error::PeerLost(_));
    let landed = contents(&region);
    let count = landed.iter().take_while(|&&byte| byte == 2).count();
    assert!((1..100_000).contains(&count) && landed[count..].iter().all(|&byte| byte == 0));
}

/// Starts the longest TLS hello that there may be, from another host, and never ends it.
fn stranger(listener: SocketAddr) -> TcpStream {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &"127.0.0.2:0".parse::<SocketAddr>().unwrap()).unwrap();
    net::connect(&socket, &listener).unwrap();
    let mut stream = TcpStream::from(socket);
    let record = [&[22, 3, 1, 0x40, 0][..], &[1, 0, 0xff, 0], &[0; 0x4000 - 4]].concat();
    let _ = stream.write_all(&record.repeat(3));
    stream
}

fn strangers_crowd_out_only_each_other(test: &Test) {
    let owner = test.role(|side| {
        let domain = Domain::new().unwrap();
        let region = domain.register(TEXT.to_vec(), Rights::REMOTE_READ).unwrap();
        let publication = domain.publish("far://127.0.0.1:0?auth=owner", &region).unwrap();
        side.say(publication.address());
        side.linger();
    });
    Authority::new("owner");
    let mut peer = owner.spawn();
    let listener = socket_address(&peer.hear().parse().unwrap());
    let read_through = move |address| {
        let address = format!("far://{address}?lane=tcp&auth=owner");
        let mut remote = Domain::new().unwrap().open(&address, Duration::ZERO).unwrap();
        remote.read_at(0, &mut [0; TEXT.len()]).unwrap();
        remote
    };
    let mut admitted = read_through(listener);
    let status = |field: &str| -> usize {
        let text = std::fs::read_to_string(format!("/proc/{}/status", peer.pid())).unwrap();
        text.split_once(field).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };
    let before = status("VmHWM:");

    // This one is older than every stranger, and goes on only when they have all come.
    let ((arrive, arrived), (go, gone)) =
        (std::sync::mpsc::channel(), std::sync::mpsc::channel::<()>());
    let slow = relay_to(listener, move |_| _ = (arrive.send(()), gone.recv()));
    let slow = std::thread::spawn(move || read_through(slow));
    arrived.recv().unwrap();
    let strangers: Vec<_> = (0..limits::MAX_HANDSHAKES * 3).map(|_| stranger(listener)).collect();
    read_through(listener);
    drop(go);
    slow.join().unwrap();
    let is_kept = |it: &&TcpStream| {
        net::recv(it, &mut [0], RecvFlags::DONTWAIT) == Err(rustix::io::Errno::AGAIN)
    };
    assert!(strangers.iter().filter(is_kept).count() <= limits::MAX_HANDSHAKES);
    admitted.read_at(0, &mut [0; TEXT.len()]).unwrap();

    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", peer.pid())).unwrap().count();
    assert!(descriptors < limits::MAX_HANDSHAKES + 32, "{descriptors}");
    assert!(status("VmHWM:") - before < limits::MAX_HANDSHAKES * 100);
}
