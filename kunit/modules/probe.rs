// SPDX-License-Identifier: GPL-2.0

//! Checks of the safe API that need the stock kernel's speed, its namespaces, or a module to unload.
//! `scripts/tests/conn/conn-probe` picks one with the parameter, and loading fails if that does.

mod busy_peer;
mod service;

use core::{
    mem,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};
use kernel::{
    sizes::SZ_1M,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    workqueue,
};
use rdma_fixture::{
    conn::{Pair, LONG, RXE, SIW},
    ensure,
};
use rdma_rw_rs::{conn::*, prelude::*};

module! {
    type: Probe,
    name: "rdma_conn_probe",
    description: "Checks of the safe API of rdma_rw_rs",
    license: "GPL v2",
    params: {
        check: u8 {
            default: 0,
            description: "Which check to run",
        },
    },
}

/// Only the namespace that the module is loaded from has this address.
const ELSEWHERE: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 1);

fn small() -> Config<'static> {
    let mut config = Config::default();
    (config.receives, config.transfer_mrs) = (1, 0..=1);
    config
}

/// Runs `work` in `count` threads of the initial namespace, and fails if any of them does.
fn in_threads(count: u32, work: impl Fn() -> Result + Send + Sync + 'static) -> Result {
    let shared = Arc::new((work, Atomic::new(0i32)), GFP_KERNEL)?;
    let spawned = (0..count).try_for_each(|_| {
        let shared = shared.clone();
        workqueue::system_long().try_spawn(GFP_KERNEL, move || {
            if let Err(error) = shared.0() {
                shared.1.store(error.to_errno(), Relaxed);
            }
        })
    });
    // SAFETY: The queue is the system's. This waits until the closures have left the module.
    unsafe { kernel::bindings::__flush_workqueue(kernel::bindings::system_long_wq) };
    spawned?;
    kernel::error::to_result(shared.1.load(Relaxed))
}

/// Each of these needs a table that is larger than kmalloc's largest block.
fn large_sizes() -> Result {
    let mut buffer = Buffer::new(513 * SZ_1M)?;
    buffer.append(&mut Buffer::from_slice(b"end")?)?;
    let mut config = small();
    config.registration_mrs = 0..=514;
    config.send_queue = Endpoint::resolve((SIW, 1).into(), LONG)?
        .limits()
        .send_queue
        - 2 * (514 - 32);
    let pair = Pair::new(SIW, &config)?;
    let (registration, _) = pair.expose(buffer, Access::Read)?;
    let last = *registration.regions().last().ok_or(EINVAL)?;
    let end = pair.peer.read(last, LONG)?.wait(LONG)?;
    ensure!(end.chunks().flatten().eq(b"end"));
    ensure!(registration.invalidate().wait(LONG)?.len() == 513 * SZ_1M + 3);
    Ok(())
}

/// The script checks the counters.
fn crowded_reads() -> Result {
    let mut config = small();
    config.send_queue = 5;
    let pair = Arc::new(Pair::new(SIW, &config)?, GFP_KERNEL)?;
    let (_registration, region) = pair.expose(Buffer::new(4096)?, Access::Read)?;
    in_threads(100, move || {
        Ok(pair.peer.read(region, LONG)?.wait(LONG).map(drop)?)
    })
}

/// Sends back whatever it gets. One that `begins` sends the first message.
struct Echo {
    begins: bool,
}

static ECHOES: Atomic<u64> = Atomic::new(0);

impl Protocol for Echo {
    type Op = ();

    fn established(&mut self, queue: &Queue<()>, _: &[u8]) {
        if self.begins {
            let _ = queue.post(Batch::new(()).send(b"again"));
        }
    }

    fn received(&mut self, queue: &Queue<()>, message: Received<'_>) {
        if ECHOES.fetch_add(1, Relaxed) == 100 {
            pr_info!("busy\n");
        }
        let _ = queue.post(Batch::new(()).send(&message));
    }

    fn done(&mut self, _: &Queue<()>, (): (), _: Buffer, _: Result) {}

    fn closed(&mut self, _: &Queue<()>, _: &Ending) {
        pr_info!("closed\n");
    }
}

fn echo_config() -> Config<'static> {
    let mut config = small();
    config.receives = 16;
    config
}

fn peers_that_gave_up() -> Result {
    let listener = Listener::bind((SIW, 0).into())?;
    let mut clients = KVec::new();
    for _ in 0..130 {
        let endpoint = Endpoint::resolve(listener.address(), LONG)?;
        clients.push(
            endpoint.attach(&small(), Echo { begins: false })?,
            GFP_KERNEL,
        )?;
    }
    // Each waits for siw's time-out, so they do that together.
    clients.into_iter().for_each(Client::stop);
    let mut config = small();
    config.private_data = b"alive";
    let connecting = Endpoint::resolve(listener.address(), LONG)?.connect(&config)?;
    // The one that is alive has only siw's time-out, which accepting all the others could outlast.
    for _ in 0..120 {
        listener.next(LONG)?;
    }
    // siw may not have seen the last ones go yet.
    while listener.accept(&small(), LONG)?.private_data() != b"alive" {}
    connecting.established(LONG).map(drop)
}

fn another_namespace() -> Result {
    let first = Pair::new(ELSEWHERE.into(), &small())?;
    let namespace = first.owner.path().namespace.clone();
    in_threads(1, move || {
        let address = SocketAddr::from((ELSEWHERE, 0));
        ensure!(Listener::bind(address).is_err() && Namespace::current()? != namespace);
        let listener = Listener::bind_in(&namespace, address)?;
        let endpoint = Endpoint::resolve_in(&namespace, None, listener.address(), LONG)?;
        let connecting = endpoint.connect(&small())?;
        let passive = listener.accept(&small(), LONG)?;
        connecting.established(LONG)?;
        ensure!(passive.path().namespace == namespace);
        Ok(())
    })
}

/// A server and its clients that keep each other busy.
fn echoes() -> Result<(Server, [Client<()>; 2])> {
    let server = Server::start((Ipv4Addr::UNSPECIFIED, 0).into(), |request| {
        let _ = request.accept(&echo_config(), Echo { begins: false });
    })?;
    let client = |address: IpAddr| {
        let endpoint = Endpoint::resolve((address, server.address().port()).into(), LONG)?;
        endpoint.attach(&echo_config(), Echo { begins: true })
    };
    let clients = [client(RXE)?, client(SIW)?];
    Ok((server, clients))
}

struct Probe {
    _kept: Option<(Server, [Client<()>; 2])>,
}

impl kernel::Module for Probe {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        match module_parameters::check.value() {
            1 => large_sizes()?,
            2 => crowded_reads()?,
            3 => peers_that_gave_up()?,
            4 => another_namespace()?,
            5 => return echoes().map(|kept| Self { _kept: Some(kept) }),
            6 => mem::forget(echoes()?),
            7 => {
                mem::forget(echoes()?);
                return Err(ECANCELED);
            }
            8 => busy_peer::holds_off_no_timer()?,
            9 => busy_peer::holds_off_no_growth()?,
            10 => busy_peer::holds_off_no_invalidation()?,
            11 => busy_peer::outcomes_hold_off_no_message()?,
            12 => busy_peer::is_not_heard_after_disconnect()?,
            13 => service::pools_shrink_and_grow_again()?,
            14 => service::clients_find_a_free_port()?,
            15 => service::forget_callers()?,
            16 => service::fail_in_two_ways()?,
            _ => return Err(EINVAL),
        }
        Ok(Self { _kept: None })
    }
}
