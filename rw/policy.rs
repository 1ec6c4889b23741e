// SPDX-License-Identifier: GPL-2.0

//! The policy: which strategy a transfer takes, and what a QP needs for it. Limits go in and
//! counts come out; nothing here touches a device.

/// The most entries in a scatterlist or a bvec array.
pub const MAX_ENTRIES: u32 = u16::MAX as u32;

/// The most bytes that one context moves: the largest message that InfiniBand allows.
pub const MAX_BYTES: u32 = 1 << 31;

/// The most pages in one of a QP's MRs. ib_core creates them with this depth.
pub(crate) const MAX_MR_DEPTH: u32 = 256;

/// LOCAL_INV, REG_MR and the READ or WRITE.
pub(crate) const WRS_PER_MR: u32 = 3;

/// What decides whether a port's transfers use MRs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub(crate) iwarp: bool,
    /// A READ with more SGEs than this is slower than one through an MR; 0 if none is.
    pub(crate) max_sgl_rd: u32,
    pub(crate) force_mr: bool,
}

impl Policy {
    /// Whether a QP needs a pool at all.
    #[inline]
    pub(crate) fn uses_mrs(self) -> bool {
        self.iwarp || self.max_sgl_rd != 0 || self.force_mr
    }

    #[inline]
    pub(crate) fn requires_mr(self, read: bool) -> bool {
        requires_mr(self.force_mr, read, || self.iwarp)
    }

    /// If a transfer of `entries` may gain from an MR, the number of SGEs past which it does.
    #[inline]
    pub(crate) fn mr_pays_past(self, read: bool, entries: usize, max_sge: u32) -> Option<u32> {
        (self.max_sgl_rd != 0 && read && entries > self.max_sgl_rd as usize)
            .then(|| self.max_sgl_rd.min(max_sge))
    }

    /// The send queue entries for `contexts` contexts, or `u32::MAX` if that is too many.
    #[inline]
    pub(crate) fn send_wrs(self, contexts: u32, integrity: bool) -> u32 {
        let registers = integrity || self.uses_mrs();
        contexts.saturating_mul(if registers { WRS_PER_MR } else { 1 })
    }

    /// How many contexts' worth of resources `pages` pages take; 0 if the device cannot READ.
    #[inline]
    pub(crate) fn mr_factor(self, pages: u32, max_mr_pages: u32, max_sge_rd: u32) -> u32 {
        match if self.uses_mrs() {
            mr_depth(max_mr_pages)
        } else {
            max_sge_rd
        } {
            0 => 0,
            per_context => pages.div_ceil(per_context),
        }
    }
}

/// On iWARP the peer answers a READ by writing through a key, which must not be the one for
/// all of memory.
#[inline]
pub(crate) fn requires_mr(force_mr: bool, read: bool, iwarp: impl FnOnce() -> bool) -> bool {
    force_mr || (read && iwarp())
}

/// The depth of a QP's MRs, on a device that allows `max_mr_pages`.
#[inline]
pub(crate) fn mr_depth(max_mr_pages: u32) -> u32 {
    max_mr_pages.min(MAX_MR_DEPTH)
}

/// Whether one context may move `bytes` at `remote_addr`, whose addresses must not wrap.
#[inline]
pub(crate) fn fits(remote_addr: u64, bytes: impl Into<u64>) -> bool {
    let bytes = bytes.into();
    bytes <= MAX_BYTES.into() && remote_addr.checked_add(bytes).is_some()
}
