//! The real programs beside the server's table. They need the switch's privileges, so they are ignored
//! unless asked for: `cargo test -p farlane-lock --features switch switch -- --ignored`.

mod site;

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use farlane_fabric::Peer;
use farlane_fabric::auth::{Access, Credential, Permit, Resource};
use fastrand::Rng;
use site::Site;

use super::rig::{Outcome, Rig, frame};
use crate::limits::{MAX_SWITCH_NAME, MAX_SWITCH_QUEUE};
use crate::service::Policy;
use crate::wire::datagram::MAX_OPS;
use crate::wire::op::{self, ACQUIRE, AGAIN, GRANTED, Op, QUEUED, RELEASE, Refusal, TRY};
use crate::{Mode, Name, Priority, Quota};

fn ops(action: u8, transaction: u64, name: &Name, mode: Mode) -> Vec<Op> {
    let mut ops = Vec::new();
    Op::new(action, transaction, 0).put(name, mode, Priority::Normal, &mut ops);
    ops
}

fn actions(answers: Vec<(u32, Op)>) -> Vec<u8> {
    answers.iter().map(|(_, op)| op.action).collect()
}

/// Has a lock moved into the switch, with room for so many claims, by a client that may share it.
fn heat(site: &mut Site, client: u32, name: &Name, claims: u64) {
    for action in [ACQUIRE, RELEASE].repeat(8) {
        for transaction in 0..claims {
            site.ask(client, &ops(action, u64::MAX - transaction, name, Mode::Shared));
        }
        if action == RELEASE {
            site.tick();
        }
    }
    (0..8).for_each(|_| {
        _ = site.ask(
            client,
            &[ops(ACQUIRE, 0, name, Mode::Shared), ops(RELEASE, 0, name, Mode::Shared)].concat(),
        )
    });
    site.tick();
    assert!(site.rig.as_mut().unwrap().locks().contains(&(name.clone(), 0)));
}

/// Clients that ask, repeat themselves, cancel and release at random, on locks whose popularity shifts.
struct History {
    rng: Rng,
    names: Vec<Name>,
    /// By transaction: its client, and what it asked for.
    claims: BTreeMap<u64, (u32, Name, Mode, Priority)>,
    count: u64,
    most: usize,
    mix: [Priority; 4],
}

impl History {
    const CLIENTS: u32 = 4;

    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let texts =
            [1, 31, 32, 33, MAX_SWITCH_NAME, MAX_SWITCH_NAME + 1].map(|it| "n".repeat(it).into());
        let mut names: Vec<Name> = [0.into(), u64::MAX.into()].into_iter().chain(texts).collect();
        rng.shuffle(&mut names);
        names.truncate(rng.usize(1..=names.len()));
        let (most, mix) =
            ([3, 12, 400][rng.usize(..3)], [(); 4].map(|()| Priority::ALL[rng.usize(..3)]));
        Self { rng, names, claims: BTreeMap::new(), count: 0, most, mix }
    }

    fn next(&mut self) -> (u32, Vec<Op>) {
        let (rng, mut ops) = (&mut self.rng, Vec::new());
        let (client, length) = (rng.u32(..Self::CLIENTS), [1, 1, 4, MAX_OPS - 3][rng.usize(..4)]);
        if rng.u8(..100) == 0 {
            self.names.rotate_left(1);
        }
        while ops.len() < length {
            let mut theirs = self.claims.iter().filter(|(_, it)| it.0 == client).map(|(it, _)| *it);
            let ends = rng.usize(..self.most) < self.claims.len() / 2 + 1;
            let old = theirs.nth(if rng.bool() { 0 } else { rng.usize(..8) }).filter(|_| ends);
            let transaction = old.unwrap_or_else(|| {
                let name = self.names
                    [rng.usize(..self.names.len()).min(rng.usize(..self.names.len()))]
                .clone();
                let mode = if rng.u8(..3) == 0 { Mode::Exclusive } else { Mode::Shared };
                self.count += 1;
                self.claims.insert(self.count, (client, name, mode, self.mix[rng.usize(..4)]));
                self.count
            });
            let action = match (old, rng.u8(..8)) {
                (None, 0) => TRY,
                (None, _) | (Some(_), 0) => ACQUIRE,
                (Some(_), _) => RELEASE,
            };
            let (_, name, mode, priority) = &self.claims[&transaction];
            Op::new(action, transaction, 0).put(name, *mode, *priority, &mut ops);
            self.claims.retain(|&it, _| it != transaction || action != RELEASE);
        }
        (client, ops)
    }
}

/// How far each claim has got. One that is granted and released in one datagram need not hear of both.
fn progress(answers: &[(u32, Op)]) -> BTreeMap<(u32, u64), u8> {
    let mut furthest = BTreeMap::new();
    for (client, op) in answers {
        let rank = [op::REFUSED, QUEUED, GRANTED, op::RELEASED, AGAIN]
            .iter()
            .position(|&it| it == op.action);
        let known = furthest.entry((*client, op.transaction.get())).or_default();
        *known = (rank.unwrap() as u8).max(*known);
    }
    furthest
}

#[test]
#[ignore = "it needs the switch's privileges"]
fn the_switch_and_the_table_answer_alike() {
    const STEPS: usize = 400;
    let (mut rig, peers) = (Rig::new(1), vec![Peer::default(); History::CLIENTS as usize]);
    let (mut asked, mut served, mut returned) = (0, 0, 0);
    for seed in crate::simulation::seeds(150) {
        let (mut history, mut tokens, mut highest) =
            (History::new(seed), BTreeMap::new(), BTreeMap::new());
        rig.restart([2, 16, 1024, 1024][history.rng.usize(..4)]);
        let mut alone = Site::new(None, Policy::default(), &peers);
        let mut switched = Site::new(Some(&mut rig), Policy::default(), &peers);
        for step in 0..STEPS {
            let (client, ops) = history.next();
            let mut answers = switched.ask(client, &ops);
            assert_eq!(
                progress(&answers),
                progress(&alone.ask(client, &ops)),
                "seed {seed}, step {step}"
            );

            answers.sort_by_key(|(_, op)| op.value.get());
            for (_, op) in answers.iter().filter(|(_, op)| op.action == GRANTED) {
                let (transaction, token) = (op.transaction.get(), op.value.get());
                let Some((_, name, ..)) = history.claims.get(&transaction) else { continue };
                match tokens.insert(transaction, token) {
                    Some(before) => assert_eq!(token, before, "seed {seed}, step {step}"),
                    None => assert!(
                        highest.insert(name.clone(), token) < Some(token),
                        "seed {seed}, step {step}"
                    ),
                }
            }
            if history.rng.u8(..8) == 0 {
                switched.tick();
            }
        }
        (asked, served, returned) =
            (asked + alone.served, served + switched.served, returned + switched.returned);
    }
    println!("{served} of {asked} datagrams reached the server, and {returned} queues went back");
    assert!(asked == STEPS || (served < asked * 3 / 4 && returned > asked / 1000));
}

#[test]
#[ignore = "it needs the switch's privileges"]
fn a_release_tells_the_whole_run_of_readers_with_no_word_to_the_server() {
    let (mut rig, name) = (Rig::new(1024), Name::from(7));
    let mut site = Site::new(Some(&mut rig), Policy::default(), &vec![Peer::default(); 3]);
    heat(&mut site, 0, &name, MAX_SWITCH_QUEUE.into());
    let (served, readers) = (site.served, 2..=u64::from(MAX_SWITCH_QUEUE));
    let client_of = |transaction| transaction as u32 / 100;
    assert_eq!(actions(site.ask(0, &ops(ACQUIRE, 1, &name, Mode::Exclusive))), [GRANTED]);
    for reader in readers.clone() {
        assert_eq!(
            actions(site.ask(client_of(reader), &ops(ACQUIRE, reader, &name, Mode::Shared))),
            [QUEUED]
        );
    }
    let mut answers = site.ask(0, &ops(RELEASE, 1, &name, Mode::Exclusive));
    assert_eq!(answers.pop().unwrap().1.action, op::RELEASED);
    let told = answers.iter().map(|(client, op)| (*client, op.action, op.transaction.get()));
    assert!(told.eq(readers.map(|it| (client_of(it), GRANTED, it))));
    assert_eq!(site.served, served);
}

#[test]
#[ignore = "it needs the switch's privileges"]
fn all_that_is_not_a_clients_own_datagram_passes_untouched() {
    let (mut rig, name, mut rng) = (Rig::new(16), Name::from("hot"), Rng::with_seed(1));
    let mut site = Site::new(Some(&mut rig), Policy::default(), &vec![Peer::default(); 2]);
    heat(&mut site, 0, &name, 1);
    for client in [0, 1] {
        let datagram = site.seal(client, &ops(ACQUIRE, 1, &name, Mode::Shared));
        let (good, rig) = (frame(client, false, &datagram), site.rig.as_mut().unwrap());
        let changed = |at: usize, bits: u8| {
            let mut frame = good.clone();
            frame[at] ^= bits;
            frame
        };
        let start = good.len() - datagram.len();
        let mut others: Vec<_> =
            (start * 8..good.len() * 8).map(|bit| changed(bit / 8, 1 << (bit % 8))).collect();
        others.extend((start..good.len()).map(|len| good[..len].to_vec()));
        // Another type of frame, another length, and then IP's options, fragments and other protocols.
        others.extend([changed(12, 0x81), changed(start - 3, 32)]);
        others.extend(match client {
            0 => vec![changed(14, 3), changed(20, 0x20), changed(21, 1), changed(23, 17 ^ 6)],
            _ => vec![changed(20, 17 ^ 44)],
        });
        others
            .extend((0..200).map(|len| {
                frame(client, false, &Vec::from_iter((0..len * 7).map(|_| rng.u8(..))))
            }));
        for other in others {
            assert_eq!(
                rig.take_frame(&other),
                Outcome { onward: Some(other), sent_back: Vec::new() }
            );
        }
        assert_eq!(rig.take_frame(&good).sent_back.len(), 1);
        assert_eq!(rig.take_frame(&good), Outcome::default(), "a datagram counts once");
    }
}

#[test]
#[ignore = "it needs the switch's privileges"]
fn a_request_by_another_way_recalls_the_lock_and_takes_its_turn() {
    let (mut rig, name) = (Rig::new(16), Name::from(7));
    let mut site = Site::new(Some(&mut rig), Policy::default(), &vec![Peer::default(); 2]);
    heat(&mut site, 0, &name, 2);
    let op = |action, transaction| ops(action, transaction, &name, Mode::Exclusive);
    assert_eq!(actions(site.ask(0, &[op(ACQUIRE, 1), op(ACQUIRE, 2)].concat())), [GRANTED, QUEUED]);
    let datagram = site.seal(1, &op(ACQUIRE, 3));
    assert_eq!(actions(site.serve(&datagram)), [QUEUED]);
    assert_eq!(site.rig.as_mut().unwrap().locks(), []);
    for next in [2, 3] {
        let answers = site.ask(0, &op(RELEASE, next - 1));
        assert!(answers.iter().any(|(_, op)| op.action == GRANTED && op.transaction == next));
    }
}

#[test]
#[ignore = "it needs the switch's privileges"]
fn a_tenant_has_its_permits_and_its_quota_in_the_switch() {
    let (mut rig, mut authority, [own, common]) =
        (Rig::new(64), Credential::new().unwrap(), ["alice-1", "common"].map(Name::from));
    let mut tenant = |name: &str| {
        let permits = [(&*format!("{name}*"), Access::Write), ("common", Access::Read)];
        let permits =
            permits.map(|(pattern, access)| Permit::new(Resource::Lock, pattern, access).unwrap());
        let mut peer = Peer::default();
        peer.credentials.push(authority.issue(name, &permits).unwrap().identity().clone());
        peer
    };
    let (alice, bob) = (tenant("alice"), tenant("bob"));
    let policy = |rate| {
        let quotas = [
            ("alice", Quota { locks: 3, ..Quota::default() }),
            ("bob", Quota { rate, ..Quota::default() }),
        ];
        Policy { per_client: 2, quotas: quotas.map(|(name, quota)| (name.into(), quota)).into() }
    };
    let mut site = Site::new(Some(&mut rig), policy(None), &[alice.clone(), alice, bob]);
    [&own, &common].into_iter().for_each(|name| heat(&mut site, 0, name, 2));

    let (mut transaction, served) = (0, site.served);
    let mut ask = |site: &mut Site, client, name, mode| {
        transaction += 1;
        let [(_, op)] = site.ask(client, &ops(ACQUIRE, transaction, name, mode))[..] else {
            panic!()
        };
        if op.action == op::REFUSED { Err(op.reason()) } else { Ok(op.action) }
    };
    assert_eq!(ask(&mut site, 0, &own, Mode::Exclusive), Ok(GRANTED));
    assert_eq!(ask(&mut site, 0, &common, Mode::Shared), Ok(GRANTED));
    assert_eq!(ask(&mut site, 0, &common, Mode::Shared), Err(Refusal::ClientLimit));
    assert_eq!(ask(&mut site, 1, &own, Mode::Shared), Ok(QUEUED));
    assert_eq!(ask(&mut site, 1, &common, Mode::Shared), Err(Refusal::TenantLimit));
    site.service.set_policy(policy(NonZeroU32::new(1)), std::time::Instant::now());
    site.tick();
    assert_eq!(ask(&mut site, 2, &common, Mode::Shared), Ok(GRANTED));
    assert_eq!(ask(&mut site, 2, &common, Mode::Shared), Ok(AGAIN), "it has one a second");
    assert_eq!(site.served, served);

    assert_eq!(ask(&mut site, 2, &own, Mode::Shared), Err(Refusal::NoPermit));
    assert_eq!(ask(&mut site, 2, &common, Mode::Exclusive), Err(Refusal::NoPermit));
    assert_eq!(site.rig.as_mut().unwrap().locks().len(), 2, "a refusal recalls nothing");
}

#[test]
#[ignore = "it needs the switch's privileges"]
fn a_late_acquire_never_follows_its_release_to_another_owner() {
    let (mut rig, name) = (Rig::new(16), Name::from(7));
    let mut site = Site::new(Some(&mut rig), Policy::default(), &vec![Peer::default(); 2]);
    heat(&mut site, 0, &name, 1);
    let op = |action| ops(action, 1, &name, Mode::Exclusive);
    let late = site.seal(0, &op(ACQUIRE));
    assert_eq!(actions(site.ask(0, &op(RELEASE))), [op::RELEASED]);
    site.replace_switch(16);
    heat(&mut site, 1, &name, 1);
    assert_eq!(site.rig.as_mut().unwrap().take_datagram(0, &late).onward, None);
    assert_eq!(site.rig.as_mut().unwrap().locks(), [(name.clone(), 0)]);
    assert_eq!(actions(site.serve(&late)), [AGAIN]);
}

#[test]
#[ignore = "it needs the switch's privileges"]
fn a_limit_spans_both_places_and_no_stale_count_refuses() {
    let (mut rig, [hot, cold]) = (Rig::new(16), [1, 2].map(Name::from));
    let policy = Policy { per_client: 1, ..Policy::default() };
    let mut site = Site::new(Some(&mut rig), policy, &[Peer::default()]);
    let mut transactions = 1..;
    for (first, second, releases) in
        [(&hot, &cold, true), (&cold, &hot, true), (&hot, &cold, false), (&cold, &hot, false)]
    {
        heat(&mut site, 0, &hot, 1);
        let [held, asked] = [(); 2].map(|()| transactions.next().unwrap());
        assert_eq!(actions(site.ask(0, &ops(ACQUIRE, held, first, Mode::Shared))), [GRANTED]);
        site.tick();
        if releases {
            site.ask(0, &ops(RELEASE, held, first, Mode::Shared));
        }
        let answer = (0..3).find_map(|_| {
            let answers = actions(site.ask(0, &ops(ACQUIRE, asked, second, Mode::Shared)));
            site.tick();
            (answers != [AGAIN]).then_some(answers)
        });
        assert_eq!(answer.unwrap(), [if releases { GRANTED } else { op::REFUSED }]);
        site.ask(
            0,
            &[ops(RELEASE, held, first, Mode::Shared), ops(RELEASE, asked, second, Mode::Shared)]
                .concat(),
        );
        site.tick();
    }
}
