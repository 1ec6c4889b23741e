// SPDX-License-Identifier: GPL-2.0

//! The files in `/proc/driver/rdma_rw_rs`, which anyone may read, and the one in debugfs.
//!
//! docs/operating.md describes them. Like `rdma`, they name only the devices that the reader's
//! network namespace can use.

use super::{
    connections::{self, Connection},
    counters::{Counters, ALL},
    devices,
    name::Name,
};
use crate::{
    prelude::*,
    sys::{
        net::Namespace,
        procfs::{Contents, ProcDir},
        BlockCache,
    },
    verbs::{Device, Qp},
};
use kernel::{debugfs, fmt};

/// The sums of one or more sets of counters.
#[derive(Default)]
struct Totals {
    sums: [u64; ALL.len()],
    peak: u32,
}

impl Totals {
    fn add(&mut self, counters: Counters) {
        for (sum, &(counter, _)) in self.sums.iter_mut().zip(ALL) {
            *sum = sum.wrapping_add(counters.sum(counter));
        }
        self.peak = self.peak.max(counters.peak());
    }

    fn named(&self) -> impl Iterator<Item = (&'static str, i64)> + '_ {
        // A gauge dips below zero if a sum sees an MR's return and misses its taking.
        let sums = self.sums.iter().map(|&sum| (sum as i64).max(0));
        let names = ALL.iter().map(|&(_, name)| name);
        Iterator::chain(names.zip(sums), [("qp_mrs_peak", self.peak.into())])
    }
}

struct Stats;

impl Contents for Stats {
    fn write(f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut totals = Totals::default();
        devices::for_each(|_, counters| totals.add(counters));
        let mut lines = totals.named();
        lines.try_for_each(|(name, value)| writeln!(f, "{name} {value}"))?;
        writeln!(f, "cache_size {}", BlockCache::bytes())
    }
}

impl debugfs::Writer for Stats {
    fn write(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        <Self as Contents>::write(f)
    }
}

fn is_visible(device: &Device) -> bool {
    Namespace::current().is_ok_and(|namespace| device.is_usable_in(&namespace))
}

fn write_name(f: &mut fmt::Formatter<'_>, device: &Device) -> fmt::Result {
    f.write_fmt(fmt!("device={}", Name::new(&device.name())))
}

fn write_device(f: &mut fmt::Formatter<'_>, device: &Device, counters: Counters) -> fmt::Result {
    let mut totals = Totals::default();
    totals.add(counters);
    write_name(f, device)?;
    let mut fields = totals.named();
    fields.try_for_each(|(name, value)| write!(f, " {name}={value}"))?;
    writeln!(f)
}

struct DeviceStats;

impl Contents for DeviceStats {
    fn write(f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut result = Ok(());
        devices::for_each(|device, counters| {
            if let Some(device) = device.filter(|device| is_visible(device)) {
                result = result.and_then(|()| write_device(f, device, counters));
            }
        });
        result
    }
}

fn write_connection(f: &mut fmt::Formatter<'_>, it: &Connection, qp: Option<&Qp>) -> fmt::Result {
    let (device, mrs) = (it.qp.device(), it.mrs);
    write_name(f, device)?;
    f.write_fmt(fmt!(
        " index={} qp={} consumer={} ended={}",
        device.index(),
        it.number,
        it.consumer,
        u8::from(qp.is_none())
    ))?;
    if let Some(peer) = it.peer {
        write!(f, " peer={peer}")?;
    }
    write!(
        f,
        " mrs_held={} mrs_in_use={} mrs_peak={} mrs_ceiling={} errors={}",
        mrs.held,
        qp.map_or(0, Qp::mrs_used),
        mrs.peak,
        mrs.ceiling.max(mrs.peak),
        it.failures
    )?;
    if let Some(last) = it.last {
        f.write_fmt(fmt!(
            " error={} during={} age_ms={}",
            last.failure.error.to_errno(),
            last.failure.during.name(),
            last.at.elapsed().as_millis()
        ))?;
    }
    writeln!(f)
}

struct ConnectionList;

impl Contents for ConnectionList {
    fn write(f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut result = Ok(());
        connections::for_each(|connection, qp| {
            if is_visible(connection.qp.device()) {
                result = result.and_then(|()| write_connection(f, connection, qp));
            }
        });
        result
    }
}

/// Dropping it removes the files, and waits for their readers.
pub(crate) struct Files {
    _proc: ProcDir,
    _debugfs: Pin<KBox<debugfs::File<Stats>>>,
}

impl Files {
    /// # Safety
    ///
    /// The module's [`devices::Devices`] and [`connections::Table`] must outlive the result.
    pub(crate) unsafe fn new() -> Result<Self> {
        let directory = ProcDir::new(c"driver/rdma_rw_rs")?;
        directory.add::<Stats>(c"stats")?;
        directory.add::<DeviceStats>(c"devices")?;
        directory.add::<ConnectionList>(c"connections")?;
        let debugfs = debugfs::Dir::new(c"rdma_rw_rs");
        Ok(Self {
            _proc: directory,
            _debugfs: KBox::pin_init(debugfs.read_only_file(c"stats", Stats), GFP_KERNEL)?,
        })
    }
}
