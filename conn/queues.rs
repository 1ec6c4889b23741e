// SPDX-License-Identifier: GPL-2.0

//! The device's objects of one connection, each holding on to those that must outlive it.

use super::{config::Config, limits::Limits, tag::Tag};
use crate::{
    bindings,
    mr_pool::MrPool,
    prelude::*,
    verbs::{
        cm::CmId,
        cq::{Cq, CqHandler},
        pd::Pd,
        Device, MrShape, Qp,
    },
};
use kernel::{error::to_result, page::PAGE_SIZE, sync::Arc, types::Opaque};

/// What outlives the QP. A mapping holds this, so that its device stays. Dropping it sleeps.
///
/// # Invariants
///
/// `device` is that of `cm`, which keeps it registered.
pub(super) struct Domain {
    pub(super) cq: Cq,
    pd: Pd,
    device: *mut bindings::ib_device,
    pub(super) port: u32,
    cm: Arc<CmId>,
}

// SAFETY: ib_core's objects are not tied to a thread.
unsafe impl Send for Domain {}
// SAFETY: Nothing changes through a shared reference.
unsafe impl Sync for Domain {}

impl Domain {
    pub(super) fn device(&self) -> &Device {
        // SAFETY: By the type invariant.
        unsafe { Device::from_raw(self.device) }
    }

    pub(super) fn sge(&self, (addr, length): (u64, u32)) -> bindings::ib_sge {
        let lkey = self.pd.local_dma_lkey();
        bindings::ib_sge { addr, length, lkey }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Pool {
    Transfers,
    Registrations,
}

/// A QP with its pools, and the settings that its operations follow. Dropping it sleeps.
///
/// # Invariants
///
/// `qp` is the QP of `domain.cm`, and ours to destroy. Both lists are initialised.
#[pin_data(PinnedDrop)]
pub(super) struct Queues {
    pub(super) domain: Arc<Domain>,
    pub(super) limits: Limits,
    pub(super) max_message: usize,
    pub(super) max_transfer: usize,
    pub(super) force_mr: bool,
    pub(super) registration_depth: u32,
    #[pin]
    registration_mrs: Opaque<bindings::list_head>,
    #[pin]
    retired_mrs: Opaque<bindings::list_head>,
    qp: *mut bindings::ib_qp,
}

// SAFETY: ib_core's objects are not tied to a thread.
unsafe impl Send for Queues {}
// SAFETY: The verbs do their own locking, and the lists are only touched under the QP's lock.
unsafe impl Sync for Queues {}

fn empty_list() -> impl PinInit<Opaque<bindings::list_head>> {
    Opaque::ffi_init(|head: *mut bindings::list_head| {
        // SAFETY: `head` is valid for writes, and stays in place.
        unsafe { bindings::INIT_LIST_HEAD(head) }
    })
}

impl Queues {
    /// Creates everything but MRs. `handler` gets the completions, for `indices` of each tag.
    pub(super) fn new(
        cm: &Arc<CmId>,
        handler: Arc<dyn CqHandler>,
        config: &Config<'_>,
        limits: Limits,
        indices: usize,
    ) -> Result<Arc<Self>> {
        let (port, number) = cm.port()?;
        let device = port.device();
        // Draining takes an entry of each queue.
        let (sends, receives) = (config.check(&limits)? + 1, config.receives + 1);
        let (tags, vector) = (Tag::count(indices), config.completion_vector);
        // SAFETY: Both go into a `Domain`, which drops them before `cm`, and which the QP and
        // its pools hold on to.
        let (pd, cq) = unsafe {
            let pd = Pd::new(device)?;
            (
                pd,
                Cq::new(device, sends + receives, tags, vector, handler)?,
            )
        };
        let mut attributes = bindings::ib_qp_init_attr {
            send_cq: cq.as_raw(),
            recv_cq: cq.as_raw(),
            cap: bindings::ib_qp_cap {
                max_send_wr: sends,
                max_recv_wr: receives,
                max_send_sge: limits.send_sges,
                max_recv_sge: 1 + config.max_payload.div_ceil(PAGE_SIZE) as u32,
                max_inline_data: 0,
                max_rdma_ctxs: 0,
            },
            sq_sig_type: bindings::IB_SIGNAL_REQ_WR,
            qp_type: bindings::IB_QPT_RC,
            // SAFETY: The structure holds only integers and pointers that may be null.
            ..unsafe { core::mem::zeroed() }
        };
        let raw_pd = pd.as_raw();
        // INVARIANT: The device came from `cm`.
        let domain = Domain {
            cq,
            pd,
            device: device.as_raw(),
            port: number,
            cm: cm.clone(),
        };
        let init = try_pin_init!(Self {
            domain: Arc::new(domain, GFP_KERNEL)?,
            registration_depth: limits.mr_depth.min(config.mr_depth),
            limits,
            max_message: config.max_message,
            max_transfer: config.max_transfer,
            force_mr: config.force_mr,
            registration_mrs <- empty_list(),
            retired_mrs <- empty_list(),
            // INVARIANT: Nothing can fail after this, so the destructor will run.
            // SAFETY: The PD and the CQ are of the identifier's device, and outlive the QP.
            qp: unsafe {
                to_result(bindings::rdma_create_qp(cm.as_raw(), raw_pd, &mut attributes))?;
                (*cm.as_raw()).qp
            },
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    pub(super) fn qp(&self) -> &Qp {
        // SAFETY: By the type invariant.
        unsafe { Qp::from_raw(self.qp) }
    }

    pub(super) fn cqe(&self, tag: Tag) -> *mut bindings::ib_cqe {
        self.domain.cq.cqe(tag.into())
    }

    pub(super) fn pool(&self, pool: Pool) -> MrPool<'_> {
        match pool {
            Pool::Transfers => MrPool::rdma(self.qp()),
            // SAFETY: The list is initialised and pinned, and used nowhere else.
            Pool::Registrations => unsafe {
                MrPool::from_raw(self.qp(), self.registration_mrs.get())
            },
        }
    }

    /// MRs that are not to be used again, until the connection's worker destroys them.
    pub(super) fn retired(&self) -> MrPool<'_> {
        // SAFETY: The list is initialised and pinned, and used nowhere else.
        unsafe { MrPool::from_raw(self.qp(), self.retired_mrs.get()) }
    }

    /// Sleeps.
    pub(super) fn grow(&self, pool: Pool, count: u32) -> Result {
        let depth = match pool {
            Pool::Transfers => self.limits.mr_depth,
            Pool::Registrations => self.registration_depth,
        };
        self.pool(pool).grow(count, MrShape::Pages { depth })
    }

    /// Ends the connection, and waits until every request has completed. Nothing may post.
    pub(super) fn drain(&self) {
        self.domain.cm.disconnect();
        // SAFETY: The QP is valid, and both queues have an entry to spare.
        unsafe { bindings::ib_drain_qp(self.qp) };
    }
}

#[pinned_drop]
impl PinnedDrop for Queues {
    fn drop(self: Pin<&mut Self>) {
        self.pool(Pool::Transfers).destroy();
        self.pool(Pool::Registrations).destroy();
        self.retired().destroy();
        // SAFETY: By the type invariant.
        unsafe { bindings::rdma_destroy_qp(self.domain.cm.as_raw()) };
    }
}
