//! Two handshakes with nothing between them but what each writes.

use proptest::prelude::*;

use super::*;
use crate::Keypair;
use crate::wire::frame::Header;
use crate::wire::greeting::GREETING;

fn securities() -> [[Security; 2]; 3] {
    let (server, keys) = (Keypair::generate(), Keypair::generate());
    let (name, password) = (b"name".into(), b"password".into());
    [
        [Security::Null, Security::Null],
        [Security::PlainClient { name, password }, Security::PlainServer],
        [Security::CurveClient { keys, server: server.public }, Security::CurveServer(server)],
    ]
}

/// Runs both to their end, with `tamper` seeing each command on its way. Gives what each learnt.
fn shake(
    kinds: [Kind; 2],
    securities: [Security; 2],
    mut tamper: impl FnMut(&mut Vec<u8>),
) -> Result<[Introduction; 2], Failure> {
    let mut ends = [0, 1].map(|end| {
        let (security, identity) = (securities[end].clone(), vec![b'a' + end as u8]);
        let options = Arc::new(Options { security, identity, ..Options::default() });
        let offer = Offer { lane: None, window: 7, secret: [end as u8; 16], slack: 9 };
        Handshake::new(kinds[end], options, offer, end == 0)
    });
    let greetings = ends.each_mut().map(|end| end.out.drain(..GREETING).collect::<Vec<_>>());
    let mut is_done = [false; 2];
    for (turn, end) in [0, 1].into_iter().cycle().take(10).enumerate() {
        let mut step = match (turn, std::mem::take(&mut ends[1 - end].out)) {
            (0 | 1, unread) => {
                ends[1 - end].out = unread;
                ends[end].greeted(&Greeting::parse(&greetings[1 - end])?.unwrap())?
            }
            (_, frame) if frame.is_empty() => continue,
            (_, frame) => {
                let mut body = frame[Header::parse(&frame).unwrap().1..].to_vec();
                tamper(&mut body);
                ends[end].hear(&body)?
            }
        };
        if let Step::Approval(_) = step {
            step = ends[end].approved();
        }
        if step == Step::Admission {
            ends[end].finish();
            is_done[end] = true;
        }
    }
    assert_eq!(is_done, [true; 2], "it neither failed nor finished");
    Ok(ends.map(|end| end.peer))
}

#[test]
fn each_mechanism_introduces_both_ends_whichever_bound() {
    for [client, server] in securities() {
        for securities in [[client.clone(), server.clone()], [server, client]] {
            let [of_second, of_first] =
                shake([Kind::Dealer, Kind::Router], securities, |_| {}).unwrap();
            assert_eq!((of_first.identity, of_second.identity), (b"a".into(), b"b".into()));
            assert_eq!(of_second.offer.map(|offer| offer.secret), Some([1; 16]));
        }
    }
}

#[test]
fn ends_that_do_not_go_together_say_why() {
    let [null, [plain, _], [_, curve]] = securities();
    let [.., [stranger, _]] = securities();
    let failure = |kinds, securities| shake(kinds, securities, |_| {}).unwrap_err();
    assert_eq!(failure([Kind::Push, Kind::Sub], null), Violation::WrongKind.into());
    assert_eq!(failure([Kind::Pair; 2], [plain, curve.clone()]), Violation::Mechanism.into());
    assert_eq!(failure([Kind::Pair; 2], [stranger, curve]), Violation::Cryptographic.into());
}

proptest! {
    #![proptest_config(crate::seeded())]

    /// No change panics. Under CURVE none goes unnoticed, but for HELLO's padding.
    #[test]
    fn a_command_that_is_cut_or_changed_is_survived(
        mechanism in 0..3usize, victim in 0..4usize, place: prop::sample::Index, cuts: bool
    ) {
        let (mut count, mut is_padding) = (0, false);
        let outcome = shake([Kind::Pair; 2], securities()[mechanism].clone(), |body| {
            let place = place.index(body.len());
            if count == victim {
                if cuts { body.truncate(place) } else { body[place] ^= 1 }
                is_padding = !cuts && victim == 0 && (8..80).contains(&place);
            }
            count += 1;
        });
        prop_assert!(mechanism != 2 || is_padding || outcome.is_err());
    }
}
