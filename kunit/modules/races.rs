// SPDX-License-Identifier: GPL-2.0

//! Invalidates a registration while the peer is using it, on rxe and siw, and looks for a byte that
//! moved after the buffer was back. Loading fails with `EBADMSG` if one did, and with `ENODATA` if
//! the invalidation never met a transfer that was under way.

#![forbid(unsafe_code)]

use kernel::time::{delay::fsleep, Delta};
use rdma_fixture::conn::{Pair, LONG, RXE, SIW};
use rdma_rw_rs::{
    conn::{Access, Buffer, Config, Listener, WaitError},
    prelude::*,
};

module! {
    type: Races,
    name: "rdma_conn_races",
    description: "Races invalidation against the peer, for the tests of rdma_rw_rs",
    license: "GPL v2",
    params: {
        rounds: u32 {
            default: 10,
            description: "For each provider and race",
        },
        kib: u32 {
            default: 1024,
            description: "The size of the registration",
        },
        dropped: bool {
            default: false,
            description: "Drop the registration, and leave it to KASAN to see a late copy",
        },
    },
}

const PEERS: u8 = 0x11;
const OWNERS: u8 = 0xee;
/// How many more rounds may look for the delay that makes a race.
const SEARCH_ROUNDS: u32 = 300;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Race {
    Write,
    Read,
    /// The peer invalidates the key right behind its own READ.
    ReadAndInvalidate,
}

/// When the invalidation came, as the transfer saw it.
#[derive(Clone, Copy, PartialEq)]
enum Timing {
    Before,
    During,
    After,
}

struct Outcome {
    moved_late: bool,
    timing: Timing,
}

fn fill(buffer: &mut Buffer, byte: u8) {
    buffer.chunks_mut().for_each(|chunk| chunk.fill(byte));
}

fn count(buffer: &Buffer, byte: u8) -> usize {
    // Every packet is far longer than this.
    let samples = buffer.chunks().flat_map(|chunk| chunk.iter().step_by(16));
    samples.filter(|&&sample| sample == byte).count()
}

/// The race may well end the connection.
fn buffer_of(outcome: Result<Buffer, WaitError>) -> Result<Buffer> {
    match outcome {
        Ok(buffer) => Ok(buffer),
        Err(WaitError::Failed(failure)) => Ok(failure.buffer),
        Err(unfinished) => Err(unfinished.into()),
    }
}

/// With `drops`, the outcome of a WRITE says nothing, since its sink is gone.
fn run(
    listener: &Listener,
    race: Race,
    delay: Delta,
    drops: bool,
    buffers: &mut [Buffer; 2],
) -> Result<Outcome> {
    let mut config = Config::default();
    config.receives = 1;
    (config.transfer_mrs, config.registration_mrs) = (0..=1, 1..=1);
    let pair = Pair::through(listener, &config)?;
    let Pair { owner, peer } = &pair;
    let len = buffers[1].len();
    let [mut own, mut theirs] = core::mem::take(buffers);
    own.resize(len)?;
    let access = if race == Race::Write {
        Access::Write
    } else {
        Access::Read
    };
    fill(&mut own, 0);
    fill(&mut theirs, PEERS);
    let (registration, region) = pair.expose(own, access)?;

    let transfer = match race {
        Race::Write => peer.write(theirs, region, LONG)?,
        _ => peer.read_into(theirs, region, LONG)?,
    };
    if delay > Delta::ZERO {
        fsleep(delay);
    }
    if race == Race::ReadAndInvalidate {
        peer.send_and_invalidate(b"", region.key, LONG)?;
    }
    let transfer = transfer.wait(Delta::ZERO);
    let was_running = matches!(transfer, Err(WaitError::Unfinished(..)));
    if race == Race::ReadAndInvalidate {
        // On siw the key may be gone before the response begins, which ends the connection.
        let _ = owner.receive(LONG);
    }
    let mut own = Buffer::default();
    if drops {
        drop(registration);
    } else {
        own = buffer_of(registration.invalidate().wait(LONG))?;
    }
    let arrived = count(&own, PEERS);
    fill(&mut own, OWNERS);

    // A READ must run its course to show what it leaks. Once the QPs are gone, nothing is under way.
    let theirs = buffer_of(match transfer {
        Err(WaitError::Unfinished(_, pending)) => pending.wait(LONG),
        ended => ended,
    })?;
    for connection in [owner, peer] {
        connection.disconnect();
        connection.wait_closed(LONG)?;
    }
    // On siw a WRITE completes before it arrives, and a READ that has begun is never cut short.
    let (moved_late, had_begun, had_ended) = match race {
        Race::Write => (count(&own, PEERS) > 0, arrived > 0, arrived == len / 16),
        _ => (
            count(&theirs, OWNERS) > 0,
            count(&theirs, 0) > 0,
            !was_running,
        ),
    };
    let timing = match (had_begun, had_ended) {
        (false, _) => Timing::Before,
        (true, false) => Timing::During,
        (true, true) => Timing::After,
    };
    *buffers = [own, theirs];
    Ok(Outcome { moved_late, timing })
}

/// Runs the rounds, and then more until one has raced. Returns how many had a late byte, how many
/// raced, and how many ran.
fn run_rounds(listener: &Listener, race: Race, buffers: &mut [Buffer; 2]) -> Result<[u32; 3]> {
    let (rounds, drops) = (
        module_parameters::rounds.value(),
        module_parameters::dropped.value(),
    );
    // That race needs little luck.
    let (rounds, spread) = match race {
        Race::ReadAndInvalidate => (rounds.min(20), 1),
        _ => (rounds, 5000),
    };
    let (mut late, mut raced, mut round, mut micros) = (0, 0, 0, 0);
    while round < rounds || raced == 0 && round - rounds < SEARCH_ROUNDS {
        if round < rounds {
            micros = i64::from(round) * 1237 % spread;
        }
        let delay = Delta::from_micros(micros);
        let mut outcome = run(listener, race, delay, drops, buffers)?;
        if drops && race == Race::Write {
            // Only a twin that keeps its sink can show what this delay does.
            outcome = run(listener, race, delay, false, buffers)?;
        }
        late += u32::from(outcome.moved_late);
        match outcome.timing {
            Timing::Before => micros = (micros * 2 + 100).min(500_000),
            Timing::During => raced += 1,
            Timing::After => micros /= 3,
        }
        round += 1;
    }
    Ok([late, raced, round])
}

struct Races;

impl kernel::Module for Races {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let len = module_parameters::kib.value() as usize * 1024;
        let (mut is_clean, mut all_raced) = (true, true);
        let mut buffers = [Buffer::new(len)?, Buffer::new(len)?];
        for (provider, address) in [("rxe", RXE), ("siw", SIW)] {
            let listener = Listener::bind((address, 0).into())?;
            for race in [Race::Write, Race::Read, Race::ReadAndInvalidate] {
                let [late, raced, rounds] = run_rounds(&listener, race, &mut buffers)?;
                pr_info!("{provider} {race:?}: {late} late and {raced} raced in {rounds}\n");
                is_clean &= late == 0;
                all_raced &= raced > 0;
            }
        }
        match (is_clean, all_raced) {
            (false, _) => Err(EBADMSG),
            (true, false) => Err(ENODATA),
            (true, true) => Ok(Self),
        }
    }
}
