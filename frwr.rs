// SPDX-License-Identifier: GPL-2.0

//! An NFS/RDMA client that exposes its buffers with fast registration work requests (FRWR).
//!
//! This file decides how much may be registered ([`Plan`]) and for how long ([`Memory`]). Above
//! it, `link`, `patience` and `transport` run RPC-over-RDMA, `stream`, `target` and `session` copy
//! files, and `control` serves `scripts/frwr`.

#![forbid(unsafe_code)]

use core::mem;
use kernel::{
    miscdevice::{MiscDeviceOptions, MiscDeviceRegistration},
    page::PAGE_SIZE,
    sizes::SZ_1M,
    time::Delta,
};
use rdma_rw_rs::{
    conn::{Access, Buffer, Config, Connection, Limits, Pending, Registration, WaitError},
    prelude::*,
};
use wire::rpcrdma::{Chunk, Segment};

#[path = "frwr/control.rs"]
mod control;
#[path = "frwr/errno.rs"]
mod errno;
#[path = "frwr/link.rs"]
mod link;
#[path = "frwr/patience.rs"]
mod patience;
#[path = "frwr/roundtrip.rs"]
mod roundtrip;
#[path = "frwr/session.rs"]
mod session;
#[path = "frwr/stream.rs"]
mod stream;
#[path = "frwr/target.rs"]
mod target;
#[path = "frwr/transport.rs"]
mod transport;
#[path = "frwr/wire.rs"]
mod wire;

module! {
    type: Client,
    name: "rdma_frwr",
    description: "NFS/RDMA client with fast memory registration",
    license: "GPL v2",
}

#[pin_data]
struct Client {
    #[pin]
    _device: MiscDeviceRegistration<control::Control>,
}

impl kernel::InPlaceModule for Client {
    fn init(_module: &'static ThisModule) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            _device <- MiscDeviceRegistration::register(MiscDeviceOptions { name: c"rdma_frwr" }),
        })
    }
}

/// The most that one call moves, whatever the device could do.
const MAX_PAYLOAD: usize = SZ_1M;
/// With [`SPARE_MRS`], a chunk this long leaves room for a call in the smallest inline message.
const MAX_SEGMENTS: u32 = 16;
/// A bounce buffer can move a payload's last, partial page off its boundary, into an MR of its own.
const SPARE_MRS: u32 = 1;
/// For a call without a chunk that must not wait behind the others, such as a probe.
const SPARE_CALLS: u32 = 1;

/// How a connection is sized.
#[derive(Clone, Copy)]
struct Plan {
    /// Calls in flight.
    requests: u32,
    /// Pages in an MR.
    depth: u32,
    /// MRs that the largest payload takes.
    segments: u32,
}

impl Plan {
    /// Fits up to `requests` calls, and MRs of up to `depth` pages, to a device.
    fn new(device: &Limits, requests: u32, depth: u32) -> Result<Self> {
        if device.mr_depth == 0 {
            pr_err!("the device lacks fast registration (IB_DEVICE_MEM_MGT_EXTENSIONS)\n");
            return Err(EOPNOTSUPP);
        }
        let fit = |room: u32, each: u32| room.checked_div(each).unwrap_or(0);
        let pages = (MAX_PAYLOAD / PAGE_SIZE) as u32;
        let depth = depth.min(device.mr_depth).min(pages).max(1);
        // A call takes a Send, and for each MR a REG_MR and a LOCAL_INV.
        let send_queue = device
            .send_queue
            .saturating_sub(SPARE_CALLS + 2 * SPARE_MRS);
        let mrs = device.mrs.saturating_sub(SPARE_MRS);
        let segments = fit(pages + depth - 1, depth)
            .min(MAX_SEGMENTS)
            .min(send_queue.saturating_sub(1) / 2)
            .min(mrs);
        let requests = requests
            .min(fit(send_queue, 1 + 2 * segments))
            .min(device.receives.saturating_sub(SPARE_CALLS))
            .min(fit(mrs, segments));
        if requests == 0 {
            pr_err!("the device's queues have no room for even one call\n");
            return Err(E2BIG);
        }
        Ok(Self {
            requests,
            depth,
            segments,
        })
    }

    fn payload(&self) -> usize {
        MAX_PAYLOAD.min((self.segments * self.depth) as usize * PAGE_SIZE)
    }

    fn credits(&self) -> u32 {
        self.requests + SPARE_CALLS
    }

    /// An idle connection holds the MRs for one call. The pool grows as calls overlap.
    fn config(&self) -> Config<'static> {
        let mut config = Config::default();
        config.send_queue = self.credits();
        config.receives = self.credits();
        config.mr_depth = self.depth;
        config.registration_mrs = self.segments..=self.segments * self.requests + SPARE_MRS;
        config.transfer_mrs = 0..=0;
        config
    }
}

/// The bulk data of a call, and who can reach it.
enum Memory {
    Private(Buffer),
    Exposed(Registration, KVec<Segment>),
    /// The server may still hold a valid key.
    Retiring(Pending),
}

impl Default for Memory {
    fn default() -> Self {
        Self::Private(Buffer::default())
    }
}

impl Memory {
    /// Lets the server do what `chunk` needs and no more, from the connection's next Send on.
    fn expose(&mut self, connection: &Connection, chunk: Chunk, timeout: Delta) -> Result {
        let Self::Private(buffer) = self else {
            return Ok(());
        };
        let access = match chunk {
            Chunk::Read => Access::Read,
            Chunk::Write | Chunk::Reply => Access::Write,
        };
        let most = (MAX_SEGMENTS + SPARE_MRS) as usize;
        let mut segments = KVec::with_capacity(most, GFP_KERNEL_ACCOUNT)?;
        let registration = match connection.register(mem::take(buffer), access, timeout) {
            Ok(registration) => registration,
            Err(failure) => {
                *buffer = failure.buffer;
                return Err(failure.error);
            }
        };
        let listed = registration.regions().iter().try_for_each(|region| {
            segments.push_within_capacity(Segment {
                handle: region.key,
                length: region.len,
                offset: region.addr,
            })
        });
        *self = Self::Exposed(registration, segments);
        listed.map_err(|_| E2BIG)
    }

    fn segments(&self) -> &[Segment] {
        match self {
            Self::Exposed(_, segments) => segments,
            _ => &[],
        }
    }

    /// Starts to invalidate the keys that the server's reply left valid.
    fn retire(&mut self) {
        *self = match mem::take(self) {
            Self::Exposed(registration, _) => Self::Retiring(registration.invalidate()),
            other => other,
        };
    }

    /// Waits until the server can no longer reach the memory.
    fn reclaim(&mut self, timeout: Delta) -> Result<&mut Buffer> {
        self.retire();
        *self = match mem::take(self) {
            Self::Retiring(pending) => match pending.wait(timeout) {
                Ok(buffer) => Self::Private(buffer),
                // The keys died with their connection, whose MRs are never used again.
                Err(WaitError::Failed(failure)) if !failure.buffer.is_empty() => {
                    Self::Private(failure.buffer)
                }
                Err(WaitError::Failed(failure)) => return Err(failure.error),
                Err(WaitError::Unfinished(error, pending)) => {
                    *self = Self::Retiring(pending);
                    return Err(error);
                }
            },
            other => other,
        };
        match self {
            Self::Private(buffer) => Ok(buffer),
            _ => Err(EBUSY),
        }
    }
}
