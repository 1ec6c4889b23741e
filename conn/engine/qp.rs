// SPDX-License-Identifier: GPL-2.0

//! The device's objects of one connection, each holding on to those that must outlive it.

use crate::{
    bindings,
    conn::config::{Config, Limits},
    mr_pool::{MrLease, MrPool},
    observe::connections,
    prelude::*,
    verbs::{
        cm::CmId,
        cq::{Cq, CqHandler},
        kept::KeeperGuard,
        pd::Pd,
        MrShape, Qp,
    },
};
use kernel::{error::to_result, page::PAGE_SIZE, sync::Arc, types::Opaque};

/// What outlives the QP. The owner of a mapping holds this, so that its device stays. Dropping it
/// sleeps.
pub(crate) struct Domain {
    pub(crate) cq: Cq,
    pub(crate) pd: Pd,
    pub(crate) port: u32,
    /// The mappings of pools' buffers.
    pub(crate) kept: KeeperGuard,
    /// Dropped last, since it keeps the device registered.
    cm: Arc<CmId>,
}

// SAFETY: ib_core's objects are not tied to a thread.
unsafe impl Send for Domain {}
// SAFETY: Nothing changes through a shared reference.
unsafe impl Sync for Domain {}

#[derive(Clone, Copy)]
pub(crate) enum PoolKind {
    Transfers,
    Registrations,
}

/// A QP with its pools, and the settings that its operations follow. Dropping it sleeps.
///
/// # Invariants
///
/// `qp` is the QP of `domain.cm`, and ours to destroy. Both lists are initialised.
#[pin_data(PinnedDrop)]
pub(crate) struct OwnedQp {
    pub(crate) domain: Arc<Domain>,
    pub(crate) limits: Limits,
    pub(crate) max_message: usize,
    pub(crate) max_transfer: usize,
    pub(crate) force_mr: bool,
    pub(crate) registration_depth: u32,
    #[pin]
    registration_mrs: Opaque<bindings::list_head>,
    #[pin]
    retired_mrs: Opaque<bindings::list_head>,
    qp: *mut bindings::ib_qp,
}

// SAFETY: ib_core's objects are not tied to a thread.
unsafe impl Send for OwnedQp {}
// SAFETY: The verbs do their own locking, and the lists are only touched under the QP's lock.
unsafe impl Sync for OwnedQp {}

fn empty_list() -> impl PinInit<Opaque<bindings::list_head>> {
    Opaque::ffi_init(|head: *mut bindings::list_head| {
        // SAFETY: `head` is valid for writes, and stays in place.
        unsafe { bindings::INIT_LIST_HEAD(head) }
    })
}

impl OwnedQp {
    /// Creates everything but MRs. `handler` gets the completions, for `indices` of each tag.
    /// `config` must have passed its check against `limits`.
    pub(crate) fn new(
        cm: &Arc<CmId>,
        handler: Arc<dyn CqHandler>,
        config: &Config<'_>,
        limits: Limits,
        indices: usize,
    ) -> Result<Arc<Self>> {
        let (port, number) = cm.port()?;
        let (device, vector) = (port.device(), config.completion_vector);
        // Draining takes an entry of each queue.
        let sends = config.send_queue + config.registration_entries() + 1;
        let receives = config.receives + 1;
        // SAFETY: It goes into a `Domain`, which drops it before `cm`, and which the QP holds.
        let pd = unsafe { Pd::new(device)? };
        // SAFETY: It goes into the same `Domain`.
        let cq = unsafe { Cq::new(device, sends + receives, indices, vector, handler)? };
        // SAFETY: It goes into the same `Domain`, and only this QP is given its mappings.
        let kept = unsafe { KeeperGuard::new(device)? };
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
        let (raw_pd, raw_cm) = (pd.as_raw(), cm.as_raw());
        let (port, cm) = (number, cm.clone());
        let domain = Domain {
            cq,
            pd,
            port,
            kept,
            cm,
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
            qp: {
                // SAFETY: The PD and the CQ are of the identifier's device, and outlive the QP.
                to_result(unsafe { bindings::rdma_create_qp(raw_cm, raw_pd, &mut attributes) })?;
                // INVARIANT: Nothing can fail after this, so the destructor will run.
                // SAFETY: The identifier is valid, and only the call above sets the field.
                unsafe { (*raw_cm).qp }
            },
        });
        let qp = Arc::pin_init(init, GFP_KERNEL)?;
        qp.list(config).map(|()| qp)
    }

    /// Has `rdma-rw connections` show it. Sleeps.
    fn list(&self, config: &Config<'_>) -> Result {
        // SAFETY: Only the destructor destroys the QP.
        unsafe { connections::open(self.as_qp(), Some(self.domain.cm.addresses().1))? };
        let pooled = self.limits.mr_depth > 0 && self.limits.policy(self.force_mr).uses_mrs();
        let transfers = if pooled {
            *config.transfer_mrs.end()
        } else {
            0
        };
        let ceiling = transfers.saturating_add(*config.registration_mrs.end());
        connections::set_ceiling(self.as_qp(), ceiling);
        Ok(())
    }

    pub(crate) fn as_qp(&self) -> &Qp {
        // SAFETY: By the type invariant.
        unsafe { Qp::from_raw(self.qp) }
    }

    pub(crate) fn pool(&self, pool: PoolKind) -> MrPool<'_> {
        match pool {
            PoolKind::Transfers => MrPool::rdma(self.as_qp()),
            // SAFETY: The list is initialised and pinned, and used nowhere else.
            PoolKind::Registrations => unsafe {
                MrPool::from_raw(self.as_qp(), self.registration_mrs.get())
            },
        }
    }

    /// MRs that are not to be used again, until the connection's worker destroys them.
    pub(crate) fn retired(&self) -> MrPool<'_> {
        // SAFETY: The list is initialised and pinned, and used nowhere else.
        unsafe { MrPool::from_raw(self.as_qp(), self.retired_mrs.get()) }
    }

    /// Moves an MR that is not to be used again to [`Self::retired`].
    ///
    /// # Safety
    ///
    /// It must be on lease from a pool of this QP.
    pub(crate) unsafe fn retire(&self, mr: MrLease<'_>) {
        // SAFETY: The lease was the caller's, and both pools are of one QP.
        drop(unsafe { MrLease::from_raw(self.retired(), mr.into_raw()) });
    }

    /// Retires up to `count` free MRs, and returns their number.
    pub(crate) fn retire_free(&self, pool: PoolKind, count: u32) -> u32 {
        let free = (0..count).map_while(|_| self.pool(pool).take());
        // SAFETY: Each is from a pool of this QP.
        free.map(|mr| unsafe { self.retire(mr) }).count() as u32
    }

    /// Sleeps.
    pub(crate) fn grow(&self, pool: PoolKind, count: u32) -> Result {
        let depth = match pool {
            PoolKind::Transfers => self.limits.mr_depth,
            PoolKind::Registrations => self.registration_depth,
        };
        self.pool(pool).grow(count, MrShape::Pages { depth })
    }

    /// Ends the connection, and waits until every request has completed. Nothing may post.
    pub(crate) fn drain(&self) {
        self.domain.cm.disconnect();
        // SAFETY: The QP is valid, and both queues have an entry to spare.
        unsafe { bindings::ib_drain_qp(self.qp) };
    }
}

#[pinned_drop]
impl PinnedDrop for OwnedQp {
    fn drop(self: Pin<&mut Self>) {
        connections::close(self.as_qp());
        self.pool(PoolKind::Transfers).destroy();
        self.pool(PoolKind::Registrations).destroy();
        self.retired().destroy();
        // SAFETY: By the type invariant.
        unsafe { bindings::rdma_destroy_qp(self.domain.cm.as_raw()) };
    }
}
