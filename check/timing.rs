// SPDX-License-Identifier: GPL-2.0

//! What one I/O costs on the library and on ib_core. The two take turns, each on a QP that it
//! created, so that other load on the machine strikes both alike.

use crate::{
    bed::{Bed, Code, Tally},
    loopback::{
        context::{Form, READ, WRITE},
        memory::Piece,
    },
    port::Port,
    report::{Outcome, Report},
    shapes::{Shape, ORDINARY},
    transfer::{self, Purpose, Way},
};
use kernel::time::{Instant, Monotonic};
use rdma_rw_rs::prelude::*;

const WAYS: [Way; 4] = [
    (Form::Sg, READ),
    (Form::Sg, WRITE),
    (Form::Bvec, READ),
    (Form::Bvec, WRITE),
];
/// A way gets the most rounds that fit into its time, within these bounds.
const FEWEST_ROUNDS: usize = 5;
const MOST_ROUNDS: usize = 301;
const TIME_MS: i64 = 200;

/// Times the ordinary shape of this number. After the last it reports nothing.
pub(crate) fn run(port: &Port, number: usize, report: &mut Report<'_>) -> Result {
    let Some(shape) = ORDINARY.get(number) else {
        return Ok(());
    };
    report.line(fmt!("name timing {}", shape.name))?;
    let tally = Tally::default();
    let outcome = on_two_beds(port, shape, &tally, report);
    report.line(fmt!("strangers {}", tally.strangers.get()))?;
    report.conclude(outcome)
}

fn on_two_beds(port: &Port, shape: &Shape, tally: &Tally, report: &mut Report<'_>) -> Outcome {
    let (memory, (pieces, window)) = (shape.memory()?, shape.fit(port.mr_pages)?);
    Bed::run(port, Code::Library, (&memory, window), tally, |library| {
        Bed::run(port, Code::IbCore, (&memory, window), tally, |ib_core| {
            WAYS.into_iter()
                .try_for_each(|way| compare([library, ib_core], (shape, &pieces), way, report))
        })
    })
}

fn compare(
    beds: [&Bed<'_>; 2],
    list: (&Shape, &[Piece]),
    way: Way,
    report: &mut Report<'_>,
) -> Outcome {
    let (form, direction) = transfer::names(way);
    let mut costs = [KVec::new(), KVec::new()];
    let start = Instant::<Monotonic>::now();
    for round in 0..MOST_ROUNDS {
        if round >= FEWEST_ROUNDS && start.elapsed().as_millis() >= TIME_MS {
            break;
        }
        // Neither always finds the caches and the scheduler as the other left them.
        let [ours, theirs] = &mut costs;
        let mut turns = [(beds[0], ours), (beds[1], theirs)];
        if round % 2 == 1 {
            turns.reverse();
        }
        for (bed, costs) in turns {
            match transfer::run(bed, list, way, Purpose::Timing) {
                Ok(cost) => costs.push(cost, GFP_KERNEL)?,
                Err(failure) => {
                    report.line(fmt!("way {form} {direction} on {}", bed.code.api().name))?;
                    return Err(failure);
                }
            }
        }
    }
    let (bytes, rounds) = (
        list.1.iter().map(|it| it.len).sum::<usize>(),
        costs[0].len(),
    );
    let [ours, theirs] = costs.map(|costs| {
        let total = median(costs.iter().map(|cost| cost.total));
        (total, median(costs.iter().filter_map(|cost| cost.cpu)))
    });
    Ok(report.line(fmt!(
        "cost {form} {direction} {bytes} {rounds} {} {} {} {}",
        ours.0,
        ours.1,
        theirs.0,
        theirs.1
    ))?)
}

/// 0 if there are no values.
fn median(values: impl Iterator<Item = i64> + Clone) -> i64 {
    // Core's sorts keep buffers on the stack, and these lists are short.
    let count = values.clone().count();
    let rank = |value| values.clone().filter(|&other| other <= value).count();
    let upper_half = values.clone().filter(|&value| 2 * rank(value) > count);
    upper_half.min().unwrap_or(0)
}
