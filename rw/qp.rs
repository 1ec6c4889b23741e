// SPDX-License-Identifier: GPL-2.0

//! Creates a C consumer's QP: sizes its send queue, and gives it pools that grow.

use super::{
    plan::WRS_PER_MR,
    provision::{self, Provision},
};
use crate::{
    bindings::{self, ib_qp_cap, ib_qp_init_attr},
    compat,
    mr_pool::{registry, Limits},
    prelude::*,
    verbs::{AtLoad, MrShape, Port, Qp, WeakQp},
};

/// 1 MiB in cxgb4's shallowest MRs, which is the largest I/O of nvmet and of svcrdma.
const RESERVE: u32 = 8;

/// Consumers count one MR for a transfer, but the peer chooses its size and its segments. A Linux
/// client can take 16 MRs with a call that svcrdma counts three for.
const CEILING_PER_CONTEXT: u32 = 8;

/// For srpt, whose commands are not limited by the number of its contexts.
const LOWEST_CEILING: u32 = 512;

/// These keep count of their send queue, and wait while it is full. Others drop the command.
const WAIT_FOR_ROOM: [&CStr; 2] = [c"nvmet_rdma", c"rpcrdma"];

static UPFRONT: AtLoad<bool> = AtLoad::new(false);

/// Has every pool start with, and keep, an MR for each context.
///
/// # Safety
///
/// The module must still be loading.
pub(crate) unsafe fn set_upfront_pools(upfront: bool) {
    // SAFETY: Nothing reads it while the module loads.
    unsafe { UPFRONT.set(upfront) }
}

/// A consumer's request for a QP with contexts.
pub(crate) struct NewQp<'a> {
    port: Port<'a>,
    provision: Provision<'a>,
    asked: ib_qp_cap,
    integrity: bool,
    /// Whether an MR beyond one for each context needs send queue entries of its own.
    needs_room: bool,
    send_cq_entries: u32,
}

impl<'a> NewQp<'a> {
    /// `owner` is the module that allocated the PD.
    pub(crate) fn new(
        port: Port<'a>,
        attr: &ib_qp_init_attr,
        owner: &CStr,
        send_cq_entries: u32,
    ) -> Self {
        let integrity = attr.create_flags & bindings::IB_QP_CREATE_INTEGRITY_EN as u32 != 0;
        Self {
            port,
            provision: Provision::new(port).integrity(integrity),
            asked: ib_qp_cap { ..attr.cap },
            integrity,
            needs_room: !WAIT_FOR_ROOM.contains(&owner),
            send_cq_entries,
        }
    }

    pub(crate) fn asked(&self) -> ib_qp_cap {
        ib_qp_cap { ..self.asked }
    }

    /// Whether a transfer can fail for want of a plain MR.
    fn requires_mrs(&self) -> bool {
        provision::policy(self.port, provision::ib_core_forces_mr()).requires_mr(true)
    }

    /// The most plain MRs, if the send queue is no limit.
    fn highest_ceiling(&self) -> u32 {
        let contexts = self.asked.max_rdma_ctxs;
        if !self.requires_mrs() {
            return contexts;
        }
        let devices_share = compat::limit(self.port.device().attributes().max_mr) / 4;
        let wanted = contexts.saturating_mul(CEILING_PER_CONTEXT);
        wanted.max(LOWEST_CEILING).min(devices_share).max(contexts)
    }

    /// The send queue for the consumer's own requests and `contexts` contexts, or the longest
    /// that the device has.
    fn send_queue(&self, contexts: u32) -> u32 {
        // svcrdma passes the difference of two counts, which can be below zero.
        let own = i64::from(self.asked.max_send_wr as i32);
        let size = own + i64::from(self.provision.send_wrs(contexts));
        let longest = compat::limit(self.port.device().attributes().max_qp_wr);
        u32::try_from(size).map_or(longest, |size| size.min(longest))
    }

    /// Has `create` make the QP from `attr`, in which ib_core then sees no contexts. `attr` is left
    /// with the QP's sizes, or after an error as it was. Returns the QP and its plain pool's
    /// ceiling. Sleeps.
    pub(crate) fn create<T>(
        &self,
        attr: &mut ib_qp_init_attr,
        mut create: impl FnMut(&mut ib_qp_init_attr) -> Result<T>,
    ) -> Result<(T, u32)> {
        let (contexts, highest) = (self.asked.max_rdma_ctxs, self.highest_ceiling());
        let mut attempt = |max_send_wr| {
            attr.cap = ib_qp_cap {
                max_send_wr,
                max_rdma_ctxs: 0,
                ..self.asked
            };
            let qp = create(attr).inspect_err(|_| attr.cap = self.asked());
            attr.cap.max_rdma_ctxs = contexts;
            qp
        };

        let least = self.send_queue(contexts);
        if !self.needs_room {
            return Ok((attempt(least)?, highest));
        }
        // A flush completes every request, so a longer queue must fit the CQ. An adapter may
        // refuse it all the same, since it counts `max_qp_wr` in its shortest requests.
        let longer = self.send_queue(highest).min(self.send_cq_entries);
        match (longer > least).then(|| attempt(longer)) {
            Some(Ok(qp)) => Ok((qp, contexts + (longer - least) / WRS_PER_MR)),
            _ => Ok((attempt(least)?, contexts)),
        }
    }

    /// Gives the QP its MRs. After an error it must be destroyed. Sleeps.
    ///
    /// # Safety
    ///
    /// `qp` must be the one from [`Self::create`], which nothing else knows yet.
    pub(crate) unsafe fn provide_mrs(&self, qp: &Qp, ceiling: u32) -> Result {
        let (contexts, depth) = (self.asked.max_rdma_ctxs, self.provision.mr_depth());
        if !self.provision.uses_mrs() {
            return Ok(());
        }
        // SAFETY: Nothing else knows the QP.
        let Some(name) = unsafe { WeakQp::new(qp) }.filter(|_| depth != 0) else {
            return self.provision.create_mrs(qp, contexts);
        };
        let limits = |shape, reserve: u32, ceiling: u32| Limits {
            shape,
            reserve: ceiling.min(match UPFRONT.get() {
                true => contexts,
                false => reserve.min(contexts),
            }),
            ceiling,
        };
        let reserve = if self.requires_mrs() { RESERVE } else { 0 };
        let plain = limits(MrShape::Pages { depth }, reserve, ceiling);
        let shape = MrShape::Integrity {
            depth,
            protection_depth: depth,
        };
        // A signature context takes exactly one MR.
        let integrity = limits(shape, 1, if self.integrity { contexts } else { 0 });
        registry::open(qp, name, [plain, integrity])
    }
}
