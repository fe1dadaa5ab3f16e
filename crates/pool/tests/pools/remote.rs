//! Lookups by one-sided reads.

use std::fs::File;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::thread;
use std::time::Duration;

use farlane_fabric::auth::Credential;
use farlane_fabric::{Domain, Lane, Options, Rights};
use farlane_pool::{Error, Offer, RemotePool, Source};

use crate::{Place, Words, commit_words, count_words};

fn offer(place: &Place, lane: Lane, timeout: Duration) -> (Offer, RemotePool) {
    let domain = || Domain::new().unwrap();
    let address = format!("far://127.0.0.1:0/pool-{}?auth=none", fastrand::u64(..));
    let offer = Offer::new(&domain(), &place.path, &address).unwrap();
    let remote =
        RemotePool::open(&domain(), &format!("{}?auth=none&lane={lane}", offer.address()), timeout);
    (offer, remote.unwrap())
}

fn each_lookup_sees_one_commit_while_the_pool_grows(lane: Lane) {
    const LAST: u64 = 20_000;
    let place = Place::new();
    let mut writer = place.writer();
    commit_words(&mut writer, 100);
    let (_offer, mut remote) = offer(&place, lane, Duration::from_secs(120));
    assert_eq!(remote.lane(), lane);
    thread::scope(|scope| {
        scope.spawn(|| (101..400).chain([5000, LAST]).for_each(|it| commit_words(&mut writer, it)));
        let mut count = 0;
        while count < LAST {
            let ends = remote.lookup(|view| {
                let Some(words) = view.root::<Words>("words", 1)? else { return Ok(None) };
                let len = words.len(view)?;
                let last = words.get(view, &format!("word {}", len.wrapping_sub(1)))?;
                Ok(Some((len, [words.get(view, "word 0")?, last])))
            });
            let (len, values) = ends.unwrap().unwrap();
            assert!(len >= count && values == [Some(len); 2], "{len} {values:?}");
            count = len;
        }
    });
}

#[test]
fn on_shared_memory() {
    each_lookup_sees_one_commit_while_the_pool_grows(Lane::Shm);
}

#[test]
fn on_tcp() {
    each_lookup_sees_one_commit_while_the_pool_grows(Lane::Tcp);
}

#[test]
#[ignore = "it takes an RDMA device"]
fn on_verbs() {
    each_lookup_sees_one_commit_while_the_pool_grows(Lane::Verbs);
}

#[test]
fn a_pool_that_has_grown_still_takes_its_credential() {
    let (place, domain, time) = (Place::new(), Domain::new().unwrap(), Duration::from_secs(10));
    let (mut writer, file) = (place.writer(), place.path.with_extension("credential"));
    std::fs::write(&file, Credential::new().unwrap().to_text()).unwrap();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    let auth = format!("?lane=tcp&auth={}", file.display());
    let offer = Offer::new(&domain, &place.path, &format!("far://127.0.0.1:0/pool{auth}")).unwrap();
    let open = |options| RemotePool::open(&domain, &format!("{}{options}", offer.address()), time);
    let mut remote = open(auth.as_str()).unwrap();
    commit_words(&mut writer, 30_000);
    let len =
        remote.lookup(|view| view.root::<Words>("words", 1)?.map(|it| it.len(view)).transpose());
    assert_eq!(len.unwrap(), Some(30_000));
    assert!(matches!(open("?lane=tcp&auth=none"), Err(Error::Fabric(_))));
}

#[test]
fn an_offer_that_ends_while_it_is_opened_is_followed_to_the_next() {
    let (place, domain, time) = (Place::new(), Domain::new().unwrap(), Duration::from_secs(60));
    commit_words(&mut place.writer(), 3);
    let address = format!("far:///pool-{}?auth=none", fastrand::u64(..));
    let revoked = domain.allocate(1, Rights::REMOTE_READ).unwrap().descriptor().to_bytes();
    let mut ending = domain.listen_with(&address, &Options::new().greeting(revoked)).unwrap();
    thread::scope(|scope| {
        let opening = scope.spawn(|| RemotePool::open(&Domain::new().unwrap(), &address, time));
        let cut_off = ending.accept_timeout(time).unwrap();
        // An owner that is slow to make its next offer.
        thread::sleep(Duration::from_millis(100));
        drop((ending, cut_off));
        let _offer = Offer::new(&domain, &place.path, &address).unwrap();
        let mut remote = opening.join().unwrap().unwrap();
        assert_eq!(remote.lookup(|view| count_words(view)).unwrap(), Some(3));
    });
}

#[test]
fn a_lookup_that_a_commit_crosses_is_done_again() {
    let place = Place::new();
    let (mut writer, mut attempts) = (place.writer(), 0);
    commit_words(&mut writer, 1);
    let (_offer, mut remote) = offer(&place, Lane::Shm, Duration::from_secs(2));
    let count = remote.lookup(|view| {
        let count = count_words(view);
        attempts += 1;
        commit_words(&mut writer, attempts.min(2) + 1);
        count
    });
    assert_eq!((count.unwrap(), attempts), (Some(3), 3));
    let forever =
        remote.lookup(|view| writer.set_root("n", 1, view.generation()).and(writer.commit()));
    assert!(matches!(forever, Err(Error::Unsettled)));
}

#[test]
fn any_bytes_in_the_owners_pool_give_an_answer_or_an_error() {
    let (place, mut random) = (Place::new(), fastrand::Rng::with_seed(1));
    commit_words(&mut place.writer(), 200);
    let (_offer, mut remote) = offer(&place, Lane::Shm, Duration::from_secs(10));
    let (file, bytes) = (
        File::options().write(true).open(&place.path).unwrap(),
        std::fs::read(&place.path).unwrap(),
    );
    let words: Vec<_> =
        (64 << 10..256 << 10).step_by(8).filter(|&at| bytes[at..at + 8] != [0; 8]).collect();
    let mut errors = 0;
    for _ in 0..3000 {
        let [to, from] = [(); 2].map(|()| words[random.usize(..words.len())]);
        let any = (random.u64(..) >> random.u32(..64)).to_le_bytes();
        file.write_all_at(if random.bool() { &any } else { &bytes[from..from + 8] }, to as u64)
            .unwrap();
        let found = remote.lookup(|view| {
            count_words(view)?;
            view.root::<Words>("words", 1)?.map(|words| words.get(view, "word 150")).transpose()
        });
        errors += u32::from(found.is_err());
        file.write_all_at(&bytes[to..to + 8], to as u64).unwrap();
    }
    assert!(errors > 0);
    assert_eq!(remote.lookup(|view| count_words(view)).unwrap(), Some(200));
}
