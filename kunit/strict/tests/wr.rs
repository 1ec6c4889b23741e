// SPDX-License-Identifier: GPL-2.0

//! Work requests as plain values.

use core::ptr;

use kernel::prelude::*;
use rdma_fixture::{zeroed, Done, Side};
use rdma_rw_rs::sys::bindings::{self, ib_rdma_wr, ib_reg_wr, ib_send_wr};

use crate::mr::Mr;

/// A range under a key. As the remote end of a WR, its length is ignored.
#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    pub(crate) address: u64,
    pub(crate) length: u32,
    pub(crate) key: u32,
}

impl Span {
    pub(crate) fn part(self, offset: i64, length: u32) -> Self {
        let address = self.address.wrapping_add_signed(offset);
        Self {
            address,
            length,
            ..self
        }
    }

    pub(crate) fn keyed(self, key: u32) -> Self {
        Self { key, ..self }
    }

    pub(crate) fn sge(&self) -> bindings::ib_sge {
        bindings::ib_sge {
            addr: self.address,
            length: self.length,
            lkey: self.key,
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Wr<'a> {
    pub(crate) opcode: bindings::ib_wr_opcode,
    pub(crate) flags: c_int,
    /// The WR has `repeat` SGEs, each of them `local`.
    pub(crate) local: Span,
    pub(crate) repeat: usize,
    pub(crate) remote: Span,
    /// To register or to invalidate.
    pub(crate) key: u32,
    pub(crate) mr: Option<&'a Mr<'a>>,
    pub(crate) access: u32,
}

impl<'a> Wr<'a> {
    fn transfer(opcode: bindings::ib_wr_opcode, local: Span, remote: Span) -> Self {
        Self {
            opcode,
            local,
            repeat: 1,
            remote,
            ..Self::default()
        }
    }

    pub(crate) fn write(local: Span, remote: Span) -> Self {
        Self::transfer(bindings::IB_WR_RDMA_WRITE, local, remote)
    }

    pub(crate) fn read(local: Span, remote: Span) -> Self {
        Self::transfer(bindings::IB_WR_RDMA_READ, local, remote)
    }

    pub(crate) fn read_and_invalidate(local: Span, remote: Span, key: u32) -> Self {
        Self {
            key,
            ..Self::transfer(bindings::IB_WR_RDMA_READ_WITH_INV, local, remote)
        }
    }

    pub(crate) fn send(local: Span) -> Self {
        Self::transfer(bindings::IB_WR_SEND, local, Span::default())
    }

    pub(crate) fn send_and_invalidate(local: Span, key: u32) -> Self {
        Self {
            opcode: bindings::IB_WR_SEND_WITH_INV,
            key,
            ..Self::send(local)
        }
    }

    pub(crate) fn invalidate(key: u32) -> Self {
        Self {
            opcode: bindings::IB_WR_LOCAL_INV,
            key,
            ..Self::default()
        }
    }

    pub(crate) fn register(mr: &'a Mr<'a>, access: u32) -> Self {
        let opcode = match mr.is_integrity() {
            true => bindings::IB_WR_REG_MR_INTEGRITY,
            false => bindings::IB_WR_REG_MR,
        };
        Self {
            opcode,
            key: mr.key(),
            mr: Some(mr),
            access,
            ..Self::default()
        }
    }

    pub(crate) fn with_flags(self, flags: c_int) -> Self {
        Self {
            flags: self.flags | flags,
            ..self
        }
    }

    pub(crate) fn signalled(self) -> Self {
        self.with_flags(bindings::IB_SEND_SIGNALED)
    }

    pub(crate) fn times(self, repeat: usize) -> Self {
        Self { repeat, ..self }
    }
}

/// Room for either kind of WR, of which one is used.
struct Encoded {
    rdma: ib_rdma_wr,
    registration: ib_reg_wr,
    sges: KVec<bindings::ib_sge>,
}

impl Encoded {
    fn new(wr: &Wr<'_>) -> Result<Self> {
        let mut sges = KVec::new();
        for _ in 0..wr.repeat {
            sges.push(wr.local.sge(), GFP_KERNEL)?;
        }
        Ok(Self {
            rdma: ib_rdma_wr {
                wr: zeroed(),
                remote_addr: wr.remote.address,
                rkey: wr.remote.key,
            },
            registration: ib_reg_wr {
                wr: zeroed(),
                mr: wr.mr.map_or(ptr::null_mut(), Mr::as_raw),
                key: wr.key,
                access: wr.access as c_int,
            },
            sges,
        })
    }

    fn link(&mut self, wr: &Wr<'_>, done: &Done, next: *mut ib_send_wr) -> *mut ib_send_wr {
        let mut head = ib_send_wr {
            next,
            sg_list: self.sges.as_mut_ptr(),
            num_sge: self.sges.len() as c_int,
            opcode: wr.opcode,
            send_flags: wr.flags,
            ..zeroed()
        };
        head.__bindgen_anon_1.bindgen_union_field = done.cqe() as u64;
        head.ex.bindgen_union_field = wr.key;
        if wr.mr.is_some() {
            self.registration.wr = head;
            (&raw mut self.registration).cast()
        } else {
            self.rdma.wr = head;
            (&raw mut self.rdma).cast()
        }
    }
}

/// Posts WRs as one chain. If one is refused, gives the error and its position.
///
/// # Safety
///
/// The side must be on a strict device that checks DMA, with a `Done` of its own for each WR.
pub(crate) unsafe fn post(
    side: &Side,
    wrs: &[Wr<'_>],
    dones: &[kernel::sync::Arc<Done>],
) -> Result<Option<(Error, usize)>> {
    let mut encoded = KVec::new();
    for wr in wrs {
        encoded.push(Encoded::new(wr)?, GFP_KERNEL)?;
    }
    let mut chain = KVec::from_elem(ptr::null_mut(), wrs.len() + 1, GFP_KERNEL)?;
    for (index, slot) in encoded.iter_mut().enumerate().rev() {
        chain[index] = slot.link(&wrs[index], &dones[index], chain[index + 1]);
    }
    // SAFETY: The chain is well formed. Such a device copies it, touches only mapped memory,
    // and does not let go of an MR that a WR still needs.
    let Err((error, bad)) = (unsafe { side.post_send(chain[0]) }) else {
        return Ok(None);
    };
    let position = chain.iter().position(|&wr| wr.cast_const() == bad);
    Ok(Some((error, position.ok_or(EFAULT)?)))
}
