// SPDX-License-Identifier: GPL-2.0

//! A consumer's side of one context: its storage, its lists and the calls on it.

#![expect(missing_docs, reason = "fields and calls are named as in the C API")]
#![expect(
    clippy::not_unsafe_ptr_arg_deref,
    reason = "the checks and the tests vouch for what they post"
)]

use super::{api::Api, scatterlist::ScatterList, side::Side, PORT};
use core::ptr;
use kernel::{dma::DataDirection, error::to_result, prelude::*, types::Opaque};
use rdma_rw_rs::sys::bindings::{self, bio_vec, ib_cqe, ib_send_wr};

pub const READ: DataDirection = DataDirection::FromDevice;
pub const WRITE: DataDirection = DataDirection::ToDevice;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Sg,
    /// A scatterlist with a link after every two entries.
    ChainedSg,
    Bvec,
}

pub const FORMS: [Form; 3] = [Form::Sg, Form::ChainedSg, Form::Bvec];

pub fn every_way() -> impl Iterator<Item = (Form, DataDirection)> {
    FORMS
        .into_iter()
        .flat_map(|form| [(form, READ), (form, WRITE)])
}

/// The arguments of an init call, which a test may make as wrong as it likes.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub form: Form,
    pub direction: DataDirection,
    pub port: u32,
    pub count: u32,
    /// `sg_offset`, or `bi_offset`.
    pub offset: u32,
    /// `bi_idx` and `bi_size`.
    pub index: u32,
    pub size: u32,
    pub remote_addr: u64,
    pub rkey: u32,
}

impl Call {
    /// All of `bvecs`, on the first port.
    pub fn whole(bvecs: &[bio_vec], form: Form, direction: DataDirection) -> Self {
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
pub struct Context<'a> {
    api: Api,
    side: &'a Side,
    storage: Pin<KBox<Opaque<bindings::rdma_rw_ctx>>>,
    list: ScatterList,
    bvecs: KVec<bio_vec>,
    call: Option<Call>,
}

impl<'a> Context<'a> {
    /// Storage full of rubbish, as consumers reuse theirs.
    pub fn new(api: Api, side: &'a Side, form: Form, bvecs: &[bio_vec]) -> Result<Self> {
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

    pub fn raw(&self) -> *mut bindings::rdma_rw_ctx {
        self.storage.get()
    }

    /// Returns the send queue entries that a post can take.
    pub fn init(&mut self, call: Call) -> Result<u32> {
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
            #[cfg(not(linux_7_2))]
            bi_offset: offset,
            #[cfg(linux_7_2)]
            bi_bvec_done: offset,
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

    pub fn wrs(&self, cqe: *mut ib_cqe, next: *mut ib_send_wr) -> Chain {
        // SAFETY: The context was initialised, and no post of it is running.
        Chain(unsafe {
            (self.api.ctx_wrs)(self.raw(), self.side.qp(), self.side.port(), cqe, next)
        })
    }

    pub fn post(&self, cqe: *mut ib_cqe) -> Result {
        self.post_linked(cqe, ptr::null_mut())
    }

    pub fn post_linked(&self, cqe: *mut ib_cqe, next: *mut ib_send_wr) -> Result {
        // SAFETY: As for `wrs`, and a test links only requests that may be posted.
        to_result(unsafe {
            (self.api.ctx_post)(self.raw(), self.side.qp(), self.side.port(), cqe, next)
        })
    }

    /// Calls a destructor with the given arguments, whatever the init call had.
    pub fn destroy_as(&mut self, call: Call) {
        let (ctx, qp) = (self.raw(), self.side.qp());
        self.call = None;
        // SAFETY: The context went through an init call, and no post of it is running. Only the
        // library is given arguments that do not match.
        unsafe {
            if call.form == Form::Bvec {
                (self.api.ctx_destroy_bvec)(
                    ctx,
                    qp,
                    self.side.port(),
                    self.bvecs.as_ptr(),
                    call.count,
                    call.direction.into(),
                );
            } else {
                (self.api.ctx_destroy)(
                    ctx,
                    qp,
                    self.side.port(),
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

/// A chain of requests, valid until its context changes.
#[derive(Clone, Copy)]
pub struct Chain(pub *mut ib_send_wr);
