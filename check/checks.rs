// SPDX-License-Identifier: GPL-2.0

//! The checks, in their order. Each has a connection of its own, so that none suffers from
//! another's failure.

use crate::{
    bed::{Bed, Code, Tally},
    integrity::{self, Protection},
    loopback::{
        context::{every_way, Form, READ, WRITE},
        memory::Memory,
    },
    port::Port,
    report::{Outcome, Report},
    shapes::{Shape, ORDINARY, OTHERS},
    transfer::{self, Purpose, Way},
};
use kernel::time::{delay::fsleep, Delta};
use rdma_rw_rs::prelude::*;

/// Enough for a dozen firmware commands.
const TIME_TO_GROW: Delta = Delta::from_millis(50);

#[derive(Clone, Copy)]
enum Check {
    /// A Send arrives, and the peer registers a page.
    Connection,
    Shape(Code, &'static Shape),
    Integrity(&'static str, Protection),
}

const INTEGRITY: [Check; 3] = [
    Check::Integrity("T10-PI", Protection::Passed),
    Check::Integrity("T10-PI in memory only", Protection::InMemory),
    Check::Integrity("T10-PI with a bad guard", Protection::BadGuard),
];

fn nth(number: usize) -> Option<Check> {
    let on = |code, shapes: &'static [Shape]| shapes.iter().map(move |it| Check::Shape(code, it));
    let mut groups: [&mut dyn Iterator<Item = Check>; 5] = [
        &mut core::iter::once(Check::Connection),
        &mut on(Code::Library, &ORDINARY),
        &mut on(Code::Library, &OTHERS),
        &mut INTEGRITY.into_iter(),
        &mut on(Code::IbCore, &ORDINARY),
    ];
    groups.iter_mut().flatten().nth(number)
}

/// Runs the check of this number. After the last it reports nothing.
pub(crate) fn run(port: &Port, number: usize, report: &mut Report<'_>) -> Result {
    let Some(check) = nth(number) else {
        return Ok(());
    };
    match check {
        Check::Connection => report.line(fmt!("name connection")),
        Check::Shape(Code::IbCore, shape) => report.line(fmt!("name {} on ib_core", shape.name)),
        Check::Shape(_, &Shape { name, .. }) | Check::Integrity(name, _) => {
            report.line(fmt!("name {name}"))
        }
    }?;
    if matches!(check, Check::Integrity(..)) && !port.has_t10_pi {
        return report.line(fmt!("result not offered"));
    }
    let (tally, mut way) = (Tally::default(), None);
    let outcome = attempt(check, port, &tally, &mut way);
    if let Some((form, direction)) = way.filter(|_| outcome.is_err()).map(transfer::names) {
        report.line(fmt!("way {form} {direction}"))?;
    }
    let (bytes, mrs, strangers) = (tally.bytes.get(), tally.mrs.get(), tally.strangers.get());
    report.line(fmt!("bytes {bytes}\nmrs {mrs}\nstrangers {strangers}"))?;
    report.conclude(outcome)
}

/// Leaves in `way` the last one that it tried.
fn attempt(check: Check, port: &Port, tally: &Tally, way: &mut Option<Way>) -> Outcome {
    match check {
        Check::Connection => {
            let memory = Memory::scattered(0)?;
            Bed::run(port, Code::Library, (&memory, 1), tally, |_| Ok(()))
        }
        Check::Shape(code, shape) => {
            let (memory, (pieces, window)) = (shape.memory()?, shape.fit(port.mr_pages)?);
            Bed::run(port, code, (&memory, window), tally, |bed| {
                let mut round = || {
                    every_way().try_for_each(|next| {
                        *way = Some(next);
                        transfer::run(bed, (shape, &pieces), next, Purpose::Check).map(drop)
                    })
                };
                round()?;
                // There the first READs use SGEs, while a workqueue allocates MRs for later ones.
                if port.prefers_mrs && code == Code::Library && pieces.len() > 1 {
                    fsleep(TIME_TO_GROW);
                    round()?;
                }
                Ok(())
            })
        }
        Check::Integrity(_, protection) => {
            let (memory, code) = (integrity::memory()?, Code::LibraryWithT10Pi);
            let directions: &[_] = match protection {
                Protection::BadGuard => &[READ],
                // The second round finds MRs that have to be invalidated.
                _ => &[READ, WRITE, READ, WRITE],
            };
            Bed::run(port, code, (&memory, integrity::PAGES), tally, |bed| {
                directions.iter().try_for_each(|&direction| {
                    *way = Some((Form::Sg, direction));
                    integrity::run(bed, protection, direction)
                })
            })
        }
    }
}
