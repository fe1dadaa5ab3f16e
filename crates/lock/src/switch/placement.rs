//! Which locks deserve the slots.
//!
//! It is a knapsack, filled greedily: each lock needs as many slots as it has claims at once, and those
//! that answer the most requests for each slot go first.

use crate::wire::note::Heat;

/// A lock in the switch counts for this much more, so that two that are alike do not keep trading places.
const LOYALTY: f32 = 1.25;

/// The score below which a lock goes home even if nothing wants its slots.
const COLD: f32 = 0.5;

/// Half of the room that is left over is shared out, up to so many slots a lock, which then overflows less often.
const SPARE: u32 = 4;

#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    /// The positions of the residents that leave, and of the offers that are wanted.
    pub evicted: Vec<usize>,
    pub wanted: Vec<usize>,
    /// The gain that another offer would have to beat.
    pub bar: f32,
    pub spare: u32,
}

pub fn plan(residents: &[(usize, Heat)], offers: &[Heat], slots: u32) -> Plan {
    let mut plan = Plan::default();
    let (cold, warm): (Vec<_>, Vec<_>) = residents.iter().partition(|(_, heat)| heat.score < COLD);
    plan.evicted.extend(cold.iter().map(|(index, _)| index));
    let warm = warm.iter().map(|(index, heat)| (heat.gain() * LOYALTY, heat.slots(), true, *index));
    let offers =
        offers.iter().enumerate().map(|(index, heat)| (heat.gain(), heat.slots(), false, index));
    let mut all: Vec<_> = warm.chain(offers).collect();

    let needed: u64 = all.iter().map(|it| u64::from(it.1)).sum();
    if needed > slots.into() {
        all.sort_by(|a, b| b.0.total_cmp(&a.0));
    } else {
        plan.spare = SPARE.min((slots - needed as u32) / (2 * all.len() as u32).max(1));
    }
    let mut free = slots;
    for (gain, size, is_resident, index) in all {
        if size <= free {
            free -= size;
            plan.wanted.extend((!is_resident).then_some(index));
            plan.bar = if free == 0 { gain } else { 0.0 };
        } else if is_resident {
            plan.evicted.push(index);
        }
    }
    plan
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heat(score: f32, peak: f32) -> Heat {
        Heat { score, peak }
    }

    #[test]
    fn slots_go_to_the_most_requests_for_each() {
        let residents = [(7, heat(100.0, 1.0)), (8, heat(300.0, 5.0)), (9, heat(0.1, 1.0))];
        let offers = [heat(50.0, 1.0), heat(2000.0, 5.0), heat(110.0, 1.0)];
        let expected = Plan { evicted: vec![9, 8], wanted: vec![1, 2], bar: 110.0, spare: 0 };
        assert_eq!(plan(&residents, &offers, 10), expected);
        assert_eq!(plan(&residents, &offers, 9).wanted, [1], "a resident wins a near tie");
        let roomy = plan(&residents, &offers, 100);
        assert_eq!(roomy, Plan { evicted: vec![9], wanted: vec![0, 1, 2], bar: 0.0, spare: SPARE });
    }
}
