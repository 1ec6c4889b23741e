// SPDX-License-Identifier: GPL-2.0

//! A consumer's side of one context: its storage, its lists and the calls on it.

use core::{iter, ptr, slice};
use kernel::{dma::DataDirection, error::to_result, prelude::*, types::Opaque};
use rdma_fixture::{Api, ScatterList, Side, PORT};
use rdma_rw_rs::sys::bindings::{self, bio_vec, ib_cqe, ib_send_wr};

pub(crate) const READ: DataDirection = DataDirection::FromDevice;
pub(crate) const WRITE: DataDirection = DataDirection::ToDevice;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    Sg,
    /// A scatterlist with a link after every two entries.
    ChainedSg,
    Bvec,
}

pub(crate) const FORMS: [Form; 3] = [Form::Sg, Form::ChainedSg, Form::Bvec];

pub(crate) fn every_way() -> impl Iterator<Item = (Form, DataDirection)> {
    FORMS
        .into_iter()
        .flat_map(|form| [(form, READ), (form, WRITE)])
}

/// The arguments of an init call, which a test may make as wrong as it likes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub(crate) form: Form,
    pub(crate) direction: DataDirection,
    pub(crate) port: u32,
    pub(crate) count: u32,
    /// `sg_offset`, or `bi_offset`.
    pub(crate) offset: u32,
    /// `bi_idx` and `bi_size`.
    pub(crate) index: u32,
    pub(crate) size: u32,
    pub(crate) remote_addr: u64,
    pub(crate) rkey: u32,
}

impl Call {
    /// All of `bvecs`.
    pub(crate) fn whole(bvecs: &[bio_vec], form: Form, direction: DataDirection) -> Self {
        Self {
            form,
            direction,
            port: PORT,
            count: bvecs.len() as u32,
            offset: 0,
            index: 0,
            size: bvecs
                .iter()
                .fold(0, |sum, bvec| bvec.bv_len.saturating_add(sum)),
            remote_addr: 0,
            rkey: 0,
        }
    }
}

/// Destroyed when it is dropped, by the destructor that matches its init call.
///
/// The pages of its lists must outlive it, and so must any post.
pub(crate) struct Context<'a> {
    api: Api,
    side: &'a Side,
    storage: Pin<KBox<Opaque<bindings::rdma_rw_ctx>>>,
    list: ScatterList,
    bvecs: KVec<bio_vec>,
    call: Option<Call>,
}

impl<'a> Context<'a> {
    /// Storage full of rubbish, as consumers reuse theirs.
    pub(crate) fn new(api: Api, side: &'a Side, form: Form, bvecs: &[bio_vec]) -> Result<Self> {
        let storage = KBox::pin(Opaque::<bindings::rdma_rw_ctx>::uninit(), GFP_KERNEL)?;
        // SAFETY: The storage is ours.
        unsafe { storage.get().write_bytes(0xa5, 1) };
        let mut copy = KVec::new();
        copy.extend_from_slice(bvecs, GFP_KERNEL)?;
        let per_array = if form == Form::ChainedSg {
            2
        } else {
            usize::MAX
        };
        Ok(Self {
            api,
            side,
            storage,
            list: ScatterList::new(bvecs, per_array)?,
            bvecs: copy,
            call: None,
        })
    }

    /// The library's, initialised.
    pub(crate) fn live(side: &'a Side, bvecs: &[bio_vec], call: Call) -> Result<(Self, u32)> {
        let mut context = Self::new(Api::RUST, side, call.form, bvecs)?;
        let wrs = context.init(call)?;
        Ok((context, wrs))
    }

    pub(crate) fn raw(&self) -> *mut bindings::rdma_rw_ctx {
        self.storage.get()
    }

    pub(crate) fn nr_ops(&self) -> u32 {
        // SAFETY: Every byte of the storage was written.
        unsafe { (*self.raw()).nr_ops }
    }

    pub(crate) fn init(&mut self, call: Call) -> Result<u32> {
        let Call {
            direction,
            port,
            count,
            offset,
            remote_addr,
            rkey,
            ..
        } = call;
        let (ctx, qp, direction) = (self.raw(), self.side.qp(), direction.into());
        let iter = bindings::bvec_iter {
            bi_sector: 0,
            bi_size: call.size,
            bi_idx: call.index,
            bi_offset: offset,
        };
        // SAFETY: The storage and the lists live until the context is destroyed. A test gives a
        // count beyond a list only where the function must refuse it.
        let wrs = unsafe {
            if call.form == Form::Bvec {
                let bvecs = self.bvecs.as_ptr();
                (self.api.ctx_init_bvec)(
                    ctx,
                    qp,
                    port,
                    bvecs,
                    count,
                    iter,
                    remote_addr,
                    rkey,
                    direction,
                )
            } else {
                let sg = self.list.as_raw();
                (self.api.ctx_init)(
                    ctx,
                    qp,
                    port,
                    sg,
                    count,
                    offset,
                    remote_addr,
                    rkey,
                    direction,
                )
            }
        };
        to_result(wrs)?;
        self.call = Some(call);
        Ok(wrs as u32)
    }

    pub(crate) fn wrs(&self, cqe: *mut ib_cqe, next: *mut ib_send_wr) -> Chain {
        // SAFETY: The context was initialised, and no post of it is running.
        Chain(unsafe { (self.api.ctx_wrs)(self.raw(), self.side.qp(), PORT, cqe, next) })
    }

    pub(crate) fn post(&self, cqe: *mut ib_cqe) -> Result {
        self.post_linked(cqe, ptr::null_mut())
    }

    pub(crate) fn post_linked(&self, cqe: *mut ib_cqe, next: *mut ib_send_wr) -> Result {
        // SAFETY: As for `wrs`, and a test links only requests that may be posted.
        to_result(unsafe { (self.api.ctx_post)(self.raw(), self.side.qp(), PORT, cqe, next) })
    }

    /// Calls a destructor with the given arguments, whatever the init call had.
    pub(crate) fn destroy_as(&mut self, call: Call) {
        let (ctx, qp) = (self.raw(), self.side.qp());
        self.call = None;
        // SAFETY: The context went through an init call, and no post of it is running. Only the
        // library is given arguments that do not match.
        unsafe {
            if call.form == Form::Bvec {
                (self.api.ctx_destroy_bvec)(
                    ctx,
                    qp,
                    PORT,
                    self.bvecs.as_ptr(),
                    call.count,
                    call.direction.into(),
                );
            } else {
                (self.api.ctx_destroy)(
                    ctx,
                    qp,
                    PORT,
                    self.list.as_raw(),
                    call.count,
                    call.direction.into(),
                );
            }
        }
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        if let Some(call) = self.call {
            self.destroy_as(call);
        }
    }
}

/// A signalled request of the consumer's own, which needs no memory at either end.
pub(crate) fn empty_write(cqe: *mut ib_cqe) -> bindings::ib_rdma_wr {
    let mut write = rdma_fixture::zeroed::<bindings::ib_rdma_wr>();
    (write.wr.opcode, write.wr.send_flags) =
        (bindings::IB_WR_RDMA_WRITE, bindings::IB_SEND_SIGNALED);
    write.wr.__bindgen_anon_1.bindgen_union_field = cqe as u64;
    write
}

/// A chain of requests, valid until its context changes.
#[derive(Clone, Copy)]
pub(crate) struct Chain(pub(crate) *mut ib_send_wr);

/// What a test looks at in a request. Fields that its opcode lacks are zero.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Seen {
    pub(crate) opcode: bindings::ib_wr_opcode,
    pub(crate) signalled: bool,
    pub(crate) cqe: usize,
    pub(crate) sges: c_int,
    pub(crate) bytes: u64,
    pub(crate) remote_addr: u64,
    /// The key that it registers or, for a READ or WRITE, that of its first SGE.
    pub(crate) key: u32,
    pub(crate) invalidated_key: u32,
    pub(crate) access: u32,
}

impl Chain {
    pub(crate) fn iter(self) -> impl Iterator<Item = Seen> {
        // SAFETY: Each request of a chain is valid.
        let follow = |link: *mut ib_send_wr| unsafe { link.as_ref() };
        let requests = iter::successors(follow(self.0), move |wr| follow(wr.next));
        requests.map(|wr| {
            let mut seen = Seen {
                opcode: wr.opcode,
                signalled: wr.send_flags & bindings::IB_SEND_SIGNALED != 0,
                cqe: wr.__bindgen_anon_1.bindgen_union_field as usize,
                sges: wr.num_sge,
                invalidated_key: wr.ex.bindgen_union_field,
                ..Seen::default()
            };
            let wr = ptr::from_ref(wr);
            // SAFETY: The opcode says which structure the request starts.
            unsafe {
                if seen.opcode == bindings::IB_WR_REG_MR {
                    let register = &*wr.cast::<bindings::ib_reg_wr>();
                    (seen.key, seen.access) = (register.key, register.access as u32);
                } else if seen.sges > 0 {
                    seen.remote_addr = (*wr.cast::<bindings::ib_rdma_wr>()).remote_addr;
                    let sges = slice::from_raw_parts((*wr).sg_list, seen.sges as usize);
                    seen.key = sges[0].lkey;
                    seen.bytes = sges.iter().map(|sge| u64::from(sge.length)).sum();
                }
            }
            seen
        })
    }

    pub(crate) fn len(self) -> u32 {
        self.iter().count() as u32
    }

    pub(crate) fn find(self, opcode: bindings::ib_wr_opcode) -> Result<Seen> {
        self.iter().find(|wr| wr.opcode == opcode).ok_or(ENOENT)
    }
}
