//! The async calls.

use std::time::Duration;

use farlane_fabric::tokio::{Connection, Listener, Publication, Remote};
use farlane_fabric::{Descriptor, Domain, Error, Options, Rights};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::harness::*;

cases![many_tasks_share_one_connection, dropped_futures_lose_nothing, publications_hear_all_peers];

const _: fn() = || {
    fn is_a_handle<T: Clone + Send + Sync>() {}
    is_a_handle::<(Connection, Listener, Publication, Remote)>();
};

fn block_on(work: impl Future<Output = ()>) {
    tokio::runtime::Runtime::new().unwrap().block_on(work);
}

fn many_tasks_share_one_connection(test: &Test) {
    const PART: usize = 64 * KIB;
    let owner = test.role(|_| {
        let mut end = test.connect();
        let region = end.domain.register(vec![0; 32 * PART], Rights::all()).unwrap();
        end.offer(&region);
        while let Ok(message) = end.connection.receive() {
            end.connection.send(&message).unwrap();
        }
    });
    let peer = owner.spawn();
    block_on(async {
        let listener = Listener::new(&Domain::new().unwrap(), here(), &Options::new()).unwrap();
        let connection = listener.accept().await.unwrap();
        test.check_lane(connection.info());
        let descriptor = Descriptor::from_bytes(&connection.receive().await.unwrap()).unwrap();
        let region = connection.import(&descriptor).await.unwrap();
        let mut tasks = JoinSet::new();
        for number in 1..32u8 {
            let (connection, region) = (connection.clone(), region.clone());
            tasks.spawn(async move {
                let (bytes, at) = (pattern(number.into(), PART), u64::from(number) * PART as u64);
                connection.write(&region, at, bytes.clone()).await.unwrap();
                assert_same(&connection.read(&region, at, vec![0; PART]).await.unwrap(), &bytes);
                connection.fetch_add(&region, 0, 1).await.unwrap();
                connection.send(&[number]).await.unwrap();
                connection.receive().await.unwrap()[0]
            });
        }
        let mut echoed = tasks.join_all().await;
        echoed.sort_unstable();
        assert_eq!(echoed, Vec::from_iter(1..32));
        assert_eq!(connection.compare_swap(&region, 0, 0, 0).await, Ok(31));
    });
    peer.finish();
}

fn dropped_futures_lose_nothing(test: &Test) {
    const BRIEFLY: Duration = Duration::from_millis(5);
    let owner = test.role(|side| {
        let domain = Domain::new().unwrap();
        let region = served(&domain, &pattern(1, MIB));
        let connection = test.accept(&mut domain.listen(here()).unwrap());
        let mut end = End { domain, connection };
        end.offer(&region);
        for number in 0..50 {
            sleep_ms(u64::from(number % 10));
            end.connection.send(&[number]).unwrap();
        }
        side.linger();
    });
    let peer = owner.spawn();
    block_on(async {
        let connection = Connection::connect(&Domain::new().unwrap(), DIAL, &Options::new()).await;
        let connection = connection.unwrap();
        let descriptor = Descriptor::from_bytes(&connection.receive().await.unwrap()).unwrap();
        let region = connection.import(&descriptor).await.unwrap();
        let mut next = 0;
        while next < 50 {
            if let Ok(message) = timeout(BRIEFLY, connection.receive()).await {
                assert_eq!(*message.unwrap(), [next]);
                next += 1;
            }
        }

        peer.stop();
        let _ = timeout(BRIEFLY, connection.read(&region, 0, vec![0; MIB])).await;
        // Had the dropped read freed its buffer, this would most likely be the same memory.
        let bystander = vec![7; MIB];
        peer.resume();
        assert_same(&connection.read(&region, 0, vec![0; MIB]).await.unwrap(), &pattern(1, MIB));
        assert_same(std::hint::black_box(&bystander), &vec![7; MIB]);

        let waiting = tokio::spawn(async move { connection.receive().await });
        peer.kill();
        refused!(waiting.await.unwrap(), Error::PeerLost(_));
    });
}

fn publications_hear_all_peers(test: &Test) {
    let writer = test.role(|_| {
        block_on(async {
            let remote = Remote::open(&Domain::new().unwrap(), DIAL, PATIENCE).await.unwrap();
            remote.notify(remote.fetch_add(0, 1).await.unwrap()).await.unwrap();
        });
    });
    let (peers, domain) = ([(); 3].map(|()| writer.spawn()), Domain::new().unwrap());
    let region = domain.allocate(8, Rights::REMOTE_ATOMIC).unwrap();
    block_on(async {
        let (publication, mut seen) = (Publication::new(&domain, here(), &region).unwrap(), 0);
        for _ in &peers {
            seen |= 1 << publication.wait().await.unwrap().value;
        }
        assert_eq!(seen, 0b111);
        drop(publication);
        domain.listen(here()).unwrap();
    });
    peers.into_iter().for_each(Peer::finish);
}
