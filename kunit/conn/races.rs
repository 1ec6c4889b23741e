// SPDX-License-Identifier: GPL-2.0

//! Invalidates a registration while the peer is using it, on rxe and siw, and looks for a byte that
//! moved after the buffer was back. Loading fails with `EBADMSG` if one did.

#![forbid(unsafe_code)]

use core::net::{Ipv4Addr, SocketAddr};
use kernel::time::{delay::fsleep, Delta};
use rdma_rw_rs::{
    conn::{Access, Buffer, Config, Connection, Endpoint, Listener, Pending, WaitError},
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

const TIMEOUT: Delta = Delta::from_secs(120);
const PEERS: u8 = 0x11;
const OWNERS: u8 = 0xee;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Race {
    Write,
    Read,
    /// The peer invalidates the key right behind its own READ.
    ReadAndInvalidate,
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
fn buffer_of(pending: Pending) -> Result<Buffer> {
    match pending.wait(TIMEOUT) {
        Ok(buffer) => Ok(buffer),
        Err(WaitError::Failed(failure)) => Ok(failure.buffer),
        Err(unfinished) => Err(unfinished.into()),
    }
}

fn connect(listener: &Listener) -> Result<(Connection, Connection)> {
    let mut config = Config::default();
    (
        config.receives,
        config.transfer_mrs,
        config.registration_mrs,
    ) = (1, 0..=1, 1..=1);
    let connecting = Endpoint::resolve(listener.address(), TIMEOUT)?.connect(&config)?;
    let peer = listener.accept(&config, TIMEOUT)?;
    Ok((connecting.established(TIMEOUT)?, peer))
}

/// Returns whether a byte moved late, and whether the invalidation cut the transfer short.
fn run(
    listener: &Listener,
    race: Race,
    delay: Delta,
    buffers: &mut [Buffer; 2],
) -> Result<[bool; 2]> {
    let (owner, peer) = connect(listener)?;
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
    let registration = owner.register(own, access, TIMEOUT)?;
    let region = *registration.regions().first().ok_or(EINVAL)?;
    owner.send(b"keys", TIMEOUT)?;
    owner.flush(TIMEOUT)?;
    peer.receive(TIMEOUT)?;

    let transfer = match race {
        Race::Write => peer.write(theirs, region, TIMEOUT)?,
        _ => peer.read_into(theirs, region, TIMEOUT)?,
    };
    if race == Race::ReadAndInvalidate {
        peer.send_and_invalidate(b"", region.key, TIMEOUT)?;
        // On siw the key may be gone before the response begins, which ends the connection.
        let _ = owner.receive(TIMEOUT);
    } else {
        fsleep(delay);
    }
    let mut own = Buffer::default();
    if module_parameters::dropped.value() {
        drop(registration);
    } else {
        own = buffer_of(registration.invalidate())?;
    }
    let arrived = count(&own, PEERS);
    fill(&mut own, OWNERS);

    // A READ must run its course to show what it leaks. Once the QPs are gone, nothing is under way.
    let theirs = buffer_of(transfer)?;
    for connection in [owner, peer] {
        connection.disconnect();
        connection.wait_closed(TIMEOUT)?;
    }
    let outcome = match race {
        Race::Write => [count(&own, PEERS) > 0, (1..len / 16).contains(&arrived)],
        _ => [
            count(&theirs, OWNERS) > 0,
            (1..len / 16).contains(&count(&theirs, 0)),
        ],
    };
    *buffers = [own, theirs];
    Ok(outcome)
}

struct Races;

impl kernel::Module for Races {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let len = module_parameters::kib.value() as usize * 1024;
        let (rounds, mut is_clean) = (module_parameters::rounds.value(), true);
        let mut buffers = [Buffer::new(len)?, Buffer::new(len)?];
        for (provider, host) in [("rxe", 1), ("siw", 2)] {
            let listener =
                Listener::bind(SocketAddr::new(Ipv4Addr::new(192, 0, 2, host).into(), 0))?;
            for race in [Race::Write, Race::Read, Race::ReadAndInvalidate] {
                // That race needs no luck.
                let rounds = if race == Race::ReadAndInvalidate {
                    rounds.min(20)
                } else {
                    rounds
                };
                let (mut late, mut cut) = (0, 0);
                for round in 0..rounds {
                    let delay = Delta::from_micros(i64::from(round) * 1237 % 5000);
                    let [was_late, was_cut] = run(&listener, race, delay, &mut buffers)?;
                    (late, cut) = (late + u32::from(was_late), cut + u32::from(was_cut));
                }
                pr_info!("{provider} {race:?}: {late} late and {cut} cut short in {rounds}\n");
                is_clean &= late == 0;
            }
        }
        is_clean.then_some(Self).ok_or(EBADMSG)
    }
}
