// SPDX-License-Identifier: GPL-2.0

//! The cost of the safe API on the loopback of `null_device.c`, which `verbs.c` has created.

#![forbid(unsafe_code)]

use core::{mem, net::Ipv4Addr};
use kernel::{
    sizes::{SZ_1M, SZ_4K},
    sync::Arc,
    time::{delay::fsleep, Delta, Instant, Monotonic},
    workqueue,
};
use rdma_rw_rs::{conn::*, prelude::*};

module! {
    type: Bench,
    name: "rdma_conn_bench",
    description: "The cost of the safe API, for the benchmarks of rdma_rw_rs",
    license: "GPL v2",
}

const TIMEOUT: Delta = Delta::from_secs(60);
const MESSAGE: [u8; 64] = [0; 64];
const IN_FLIGHT: i64 = 8;
const BATCH: i64 = 200;

/// The least of several batches, since a timer can interrupt one.
fn measure(name: &str, per_step: i64, mut step: impl FnMut() -> Result) -> Result {
    let mut least = i64::MAX;
    for _ in 0..5 {
        let start = Instant::<Monotonic>::now();
        (0..BATCH).try_for_each(|_| step())?;
        least = least.min(start.elapsed().as_nanos());
    }
    pr_info!("bench: rust {name} {}\n", least / (BATCH * per_step));
    Ok(())
}

fn message(from: &Connection, to: &Connection) -> Result {
    from.send(&MESSAGE, TIMEOUT)?;
    to.receive(TIMEOUT).map(drop)
}

fn reads(name: &str, connection: &Connection) -> Result {
    let (mut buffer, len) = (Buffer::new(SZ_4K)?, SZ_4K as u32);
    let region = Region {
        addr: 0,
        key: 0,
        len,
    };
    measure(name, 1, || {
        buffer = connection
            .read_into(mem::take(&mut buffer), region, TIMEOUT)?
            .wait(TIMEOUT)?;
        Ok(())
    })
}

fn run() -> Result {
    let (listener, config) = (
        Listener::bind((Ipv4Addr::new(192, 0, 2, 3), 0).into())?,
        Config::default(),
    );
    let connecting = Endpoint::resolve(listener.address(), TIMEOUT)?.connect(&config)?;
    let passive = listener.accept(&config, TIMEOUT)?;
    let active = Arc::new(connecting.established(TIMEOUT)?, GFP_KERNEL)?;

    measure("message", IN_FLIGHT, || {
        (0..IN_FLIGHT).try_for_each(|_| active.send(&MESSAGE, TIMEOUT))?;
        (0..IN_FLIGHT).try_for_each(|_| passive.receive(TIMEOUT).map(drop))
    })?;
    measure("round-trip", 1, || {
        message(&active, &passive).and_then(|()| message(&passive, &active))
    })?;
    let mut buffer = Buffer::new(SZ_4K)?;
    measure("registration", 1, || {
        let registration = active.register(mem::take(&mut buffer), Access::Write, TIMEOUT)?;
        message(&active, &passive)?;
        buffer = registration.invalidate().wait(TIMEOUT)?;
        Ok(())
    })?;
    reads("read", &active)?;
    for _ in 0..32 {
        let active = active.clone();
        workqueue::system_dfl().try_spawn(GFP_KERNEL, move || drop(active.receive(TIMEOUT)))?;
    }
    // The guest's clock only gets this far once every thread sleeps.
    fsleep(Delta::from_secs(1));
    reads("read-with-waiters", &active)?;

    for (name, len) in [("copy-small", SZ_4K), ("copy-large", 100 * SZ_1M)] {
        let (buffer, mut bytes) = (Buffer::new(len)?, [0; 16]);
        measure(name, 1, || buffer.copy_to(len / 2, &mut bytes))?;
    }
    Ok(())
}

/// Its threads are still waiting when it has loaded, so the guest must not unload it.
struct Bench;

impl kernel::Module for Bench {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        if let Err(error) = run() {
            pr_err!("the benchmark failed: {error:?}\n");
        }
        Ok(Self)
    }
}
