// SPDX-License-Identifier: GPL-2.0

//! The checks of `probe.rs` for a service that runs for a long time.

use core::{mem, net::SocketAddr};
use kernel::{
    sizes::SZ_4K,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    time::{delay::fsleep, Delta},
};
use rdma_fixture::{
    conn::{Pair, LONG, RXE, SIW},
    ensure, ensure_eq, eventually,
};
use rdma_rw_rs::{conn::*, prelude::*};

/// The library must have a short `mr_idle_ms`.
pub(crate) fn pools_shrink_and_grow_again() -> Result {
    let mut config = Config::default();
    (
        config.transfer_mrs,
        config.registration_mrs,
        config.mr_depth,
    ) = (1..=8, 1..=8, 1);
    let pair = Pair::new(SIW, &config)?;
    let (kept, region) = pair.expose(Buffer::from_slice(b"kept")?, Access::Read)?;
    let (_also_kept, _) = pair.expose(Buffer::new(1)?, Access::Read)?;
    for _ in 0..2 {
        let (burst, _) = pair.expose(Buffer::new(6 * SZ_4K)?, Access::Read)?;
        ensure_eq!(pair.owner.usage().registration_mrs, 8);
        // Each hole takes another MR.
        let mut holes = Buffer::default();
        (0..4).try_for_each(|_| holes.append(&mut Buffer::new(1)?))?;
        let read = pair.peer.read_into(holes, region, LONG)?.wait(LONG)?;
        ensure!(read.chunks().flatten().eq(b"kept"));
        burst.invalidate().wait(LONG)?;
        // The MRs that are in use stay, and so does the first size.
        let sizes = || {
            (
                pair.owner.usage().registration_mrs,
                pair.peer.usage().transfer_mrs,
            )
        };
        eventually(|| sizes() == (2, 1))?;
    }
    ensure!(kept.invalidate().wait(LONG)?.len() == 4);
    Ok(())
}

/// Counts its connections, and calls again after each.
struct Caller {
    established: Arc<Atomic<u32>>,
    redials: bool,
}

impl Protocol for Caller {
    type Op = ();

    fn established(&mut self, _: &Queue<()>, _: &[u8]) {
        self.established.fetch_add(1, Relaxed);
    }

    fn received(&mut self, _: &Queue<()>, _: Received<'_>) {}

    fn done(&mut self, _: &Queue<()>, (): (), _: Buffer, _: Result) {}

    fn closed(&mut self, queue: &Queue<()>, _: &Ending) {
        let (established, redials) = (self.established.clone(), self.redials);
        if redials {
            let next = Self {
                established,
                redials,
            };
            match Client::start(queue.path().peer, Delta::ZERO, &crate::small(), next) {
                Ok(client) => mem::forget(client),
                Err(ESHUTDOWN) => pr_info!("no more calls\n"),
                Err(error) => pr_err!("cannot call: {error:?}\n"),
            }
        }
    }
}

/// TCP must have most of the ports that rdma_cm picks from.
pub(crate) fn clients_find_a_free_port() -> Result {
    let listener = Listener::bind((SIW, 4791).into())?;
    let established = Arc::new(Atomic::new(0), GFP_KERNEL)?;
    for count in 1..=8 {
        let (to, config) = (listener.address(), crate::small());
        let caller = Caller {
            established: established.clone(),
            redials: false,
        };
        let client = Client::start(to, Delta::ZERO, &config, caller)?;
        let accepted = listener.accept(&config, LONG)?;
        eventually(|| established.load(Relaxed) == count)?;
        ensure_eq!(client.path().local, accepted.path().peer);
        drop(Pair::through(&listener, &config)?);
    }
    Ok(())
}

/// Leaves clients that call in vain for ever, one that has yet to, and a watched server.
pub(crate) fn forget_callers() -> Result {
    let established = Arc::new(Atomic::new(0), GFP_KERNEL)?;
    for (address, after) in [(RXE, Delta::ZERO), (SIW, Delta::ZERO), (RXE, LONG)] {
        let caller = Caller {
            established: established.clone(),
            redials: true,
        };
        mem::forget(Client::start(
            SocketAddr::new(address, 1),
            after,
            &crate::small(),
            caller,
        )?);
    }
    let server = Server::start((RXE, 0).into(), |_| {})?;
    server.watch(move |_| established.store(0, Relaxed))?;
    mem::forget(server);
    fsleep(Delta::from_millis(100));
    Ok(())
}

/// The script looks for both in the kernel's log.
pub(crate) fn fail_in_two_ways() -> Result {
    let mut config = crate::small();
    let pair = Pair::new(RXE, &config)?;
    let (_source, region) = pair.expose(Buffer::new(8)?, Access::Read)?;
    let written = pair.peer.write(Buffer::new(8)?, region, LONG)?.wait(LONG);
    ensure_eq!(written.err().map(Error::from), Some(EACCES));
    config.receives = 0;
    ensure_eq!(Pair::new(RXE, &config).err(), Some(EINVAL));
    Ok(())
}
