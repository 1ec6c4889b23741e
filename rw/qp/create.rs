// SPDX-License-Identifier: GPL-2.0

//! Creates a C consumer's QP: sizes its send queue, and gives it pools that grow.

use super::{
    consumer::Consumer,
    provision::{self, Provision},
};
use crate::{
    bindings::{self, ib_qp_cap, ib_qp_init_attr},
    compat,
    mr_pool::{registry, PoolLimits},
    prelude::*,
    rw::policy::WRS_PER_MR,
    sys::parameters,
    verbs::{cq, CqShare, MrShape, Port, Qp, WeakQp},
};
use kernel::error::to_result;

/// 1 MiB in cxgb4's shallowest MRs, which is the largest I/O of nvmet and of svcrdma.
const RESERVE: u32 = 8;

/// Consumers count one MR for a transfer, but the peer chooses its size and its segments. A Linux
/// client can take 16 MRs with a call that svcrdma counts three for.
const CEILING_PER_CONTEXT: u32 = 8;

/// For srpt, whose commands are not limited by the number of its contexts.
const LOWEST_CEILING: u32 = 512;

/// What the send queue and its CQ have room for.
pub(crate) struct Room {
    /// The most plain MRs.
    ceiling: u32,
    /// Whether that counts on entries of the consumer's own CQ that no other QP is using.
    needs_whole_cq: bool,
    /// To be released once the QP is destroyed.
    pub(crate) cq_share: Option<CqShare>,
}

impl Room {
    fn for_mrs(ceiling: u32) -> Self {
        Self {
            ceiling,
            needs_whole_cq: false,
            cq_share: None,
        }
    }
}

/// A consumer's request for a QP with contexts.
///
/// # Invariants
///
/// The CQs and the SRQ of `asked` are null or valid, and on the port's device.
pub(crate) struct NewQp<'a> {
    port: Port<'a>,
    provision: Provision<'a>,
    consumer: Consumer,
    asked: ib_qp_init_attr,
    integrity: bool,
}

impl<'a> NewQp<'a> {
    /// # Safety
    ///
    /// `attr` must be valid for a QP on the port's device, and stay so during `'a`.
    pub(crate) unsafe fn new(port: Port<'a>, attr: &ib_qp_init_attr, consumer: Consumer) -> Self {
        let integrity = attr.create_flags & bindings::IB_QP_CREATE_INTEGRITY_EN as u32 != 0;
        // INVARIANT: By this function's contract.
        Self {
            port,
            provision: Provision::new(port).integrity(integrity),
            consumer,
            asked: ib_qp_init_attr {
                cap: ib_qp_cap { ..attr.cap },
                ..*attr
            },
            integrity,
        }
    }

    pub(crate) fn asked(&self) -> ib_qp_cap {
        ib_qp_cap { ..self.asked.cap }
    }

    /// Whether a transfer can fail for want of a plain MR.
    fn requires_mrs(&self) -> bool {
        provision::policy(self.port, provision::ib_core_forces_mr()).requires_mr(true)
    }

    /// The most plain MRs, if the send queue is no limit.
    fn highest_ceiling(&self) -> u32 {
        let contexts = self.asked.cap.max_rdma_ctxs;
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
        let own = i64::from(self.asked.cap.max_send_wr as i32);
        let size = own + i64::from(self.provision.send_wrs(contexts));
        let longest = compat::limit(self.port.device().attributes().max_qp_wr);
        u32::try_from(size).map_or(longest, |size| size.min(longest))
    }

    /// The entries of the send CQ that receives can take.
    fn receives(&self) -> u32 {
        let ib_qp_init_attr { cap, srq, .. } = &self.asked;
        match self.asked.recv_cq == self.asked.send_cq {
            false => 0,
            true if srq.is_null() => cap.max_recv_wr,
            // Each command is answered by one of the consumer's own requests.
            true => cap.max_send_wr,
        }
    }

    /// The most SGEs of a receive. Sleeps.
    fn receive_sges(&self) -> Result<u32> {
        if self.asked.srq.is_null() {
            return Ok(self.asked.cap.max_recv_sge);
        }
        let mut attributes = bindings::ib_srq_attr {
            max_wr: 0,
            max_sge: 0,
            srq_limit: 0,
        };
        // SAFETY: The SRQ is valid, by the type invariant.
        to_result(unsafe { bindings::ib_query_srq(self.asked.srq, &mut attributes) })?;
        Ok(attributes.max_sge)
    }

    /// Data that comes with a command never passes through the library, which cannot sync it.
    fn check_inline_data(&self) -> Result {
        let device = self.port.device();
        if !self.consumer.skips_sync_of_inline_data()
            || !device.dma().is_some_and(|dma| dma.pages_need_sync())
        {
            return Ok(());
        }
        let also = match self.receive_sges() {
            Ok(1) => return Ok(()),
            Ok(2..) => "",
            // The driver does not say.
            _ => ", and load nvmet-rdma without use_srq",
        };
        device.warn(fmt!(
            "refusing an NVMe-oF connection: this device's DMA is bounced or not coherent, and \
             nvmet would store wrong bytes for data that comes with a command; set \
             param_inline_data_size to 0 for each of its ports{also}"
        ));
        Err(EOPNOTSUPP)
    }

    /// A send queue that is longer than `least`, and the room that makes. A flush completes every
    /// request, so the CQ must have an entry for each.
    fn longer_queue(&self, least: u32) -> Option<(u32, Room)> {
        let (send_cq, receives) = (self.asked.send_cq, self.receives());
        if send_cq.is_null() {
            return None;
        }
        // SAFETY: The CQ is valid, by the type invariant.
        let is_pooled = unsafe { bindings::rs_shim_ib_cq_is_pooled(send_cq) };
        let entries = match is_pooled {
            true => compat::limit(self.port.device().attributes().max_cqe),
            // SAFETY: The CQ is valid.
            false if unsafe { cq::queues_on(send_cq) } != 0 => 0,
            // SAFETY: The CQ is valid, and its size is constant.
            false => compat::limit(unsafe { (*send_cq).cqe }),
        };
        let longest = self.send_queue(self.highest_ceiling());
        let length =
            Some(longest.min(entries.saturating_sub(receives))).filter(|&it| it > least)?;
        // The consumer claimed too few entries of a pooled CQ, and others may have the rest. So
        // the QP moves to one that has room for all its requests.
        // SAFETY: The CQ is of the pool, and the sum is at most `max_cqe`.
        let claim = || unsafe { CqShare::claim(send_cq, length + receives) };
        let room = Room {
            ceiling: self.asked.cap.max_rdma_ctxs + (length - least) / WRS_PER_MR,
            needs_whole_cq: !is_pooled,
            cq_share: is_pooled.then(claim).transpose().ok()?,
        };
        Some((length, room))
    }

    /// Has `create` make the QP from `attr`, in which ib_core then sees no contexts. `attr` is left
    /// with the QP's sizes, or after an error as it was. Sleeps.
    pub(crate) fn create<T>(
        &self,
        attr: &mut ib_qp_init_attr,
        mut create: impl FnMut(&mut ib_qp_init_attr) -> Result<T>,
    ) -> Result<(T, Room)> {
        self.check_inline_data()?;
        let (contexts, send_cq, recv_cq) =
            (self.asked.cap.max_rdma_ctxs, attr.send_cq, attr.recv_cq);
        let mut attempt = |max_send_wr, room: Room| {
            attr.cap = ib_qp_cap {
                max_send_wr,
                max_rdma_ctxs: 0,
                ..self.asked.cap
            };
            if let Some(share) = &room.cq_share {
                attr.send_cq = share.cq();
                // Consumers count on one CQ's handlers running one at a time.
                attr.recv_cq = if recv_cq == send_cq {
                    share.cq()
                } else {
                    recv_cq
                };
            }
            let qp = create(attr).inspect_err(|_| attr.cap = self.asked());
            (attr.cap.max_rdma_ctxs, attr.send_cq, attr.recv_cq) = (contexts, send_cq, recv_cq);
            match (qp, room.cq_share) {
                (Ok(qp), cq_share) => Ok((qp, Room { cq_share, ..room })),
                (Err(error), None) => Err(error),
                (Err(error), Some(share)) => {
                    // SAFETY: The port keeps its device, and no QP was made.
                    unsafe { share.release() };
                    Err(error)
                }
            }
        };

        let least = self.send_queue(contexts);
        if self.consumer.waits_for_room() {
            return attempt(least, Room::for_mrs(self.highest_ceiling()));
        }
        // An adapter may refuse the longer queue, since it counts `max_qp_wr` in its shortest
        // requests.
        let longer = self.longer_queue(least);
        let made = longer.and_then(|(length, room)| attempt(length, room).ok());
        made.map_or_else(|| attempt(least, Room::for_mrs(contexts)), Ok)
    }

    /// Gives the QP its MRs, unless the device cannot promise it all that ib_core would allocate.
    /// After an error it must be destroyed. Sleeps.
    ///
    /// # Safety
    ///
    /// `qp` must be the one from [`Self::create`], which nothing else knows yet.
    pub(crate) unsafe fn provide_mrs(&self, qp: &Qp, room: &mut Room) -> Result {
        let (contexts, depth) = (self.asked.cap.max_rdma_ctxs, self.provision.mr_depth());
        registry::keep_cq_share(qp, &mut room.cq_share)?;
        if !self.provision.uses_mrs() {
            return Ok(());
        }
        // SAFETY: Nothing else knows the QP.
        let Some(name) = unsafe { WeakQp::new(qp) }.filter(|_| depth != 0) else {
            return self.provision.create_mrs(qp, contexts);
        };
        let upfront = parameters::upfront_pools();
        let limits = |shape, reserve: u32, ceiling: u32| PoolLimits {
            shape,
            reserve: ceiling.min(match upfront {
                true => contexts,
                false => reserve.min(contexts),
            }),
            // A context that can do without an MR needs no promise of one.
            share: if reserve == 0 {
                0
            } else {
                ceiling.min(contexts)
            },
            ceiling,
            needs_whole_cq: room.needs_whole_cq,
        };
        let reserve = if self.requires_mrs() { RESERVE } else { 0 };
        let plain = limits(MrShape::Pages { depth }, reserve, room.ceiling);
        let shape = MrShape::Integrity {
            depth,
            protection_depth: depth,
        };
        // A signature context takes exactly one MR.
        let integrity = limits(shape, 1, if self.integrity { contexts } else { 0 });
        registry::open(qp, name, [plain, integrity])
    }
}
