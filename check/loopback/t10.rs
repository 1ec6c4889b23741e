// SPDX-License-Identifier: GPL-2.0

//! T10-DIF as a device must make and check it. It shares no code with the strict device.

use super::zeroed::zeroed;
use kernel::prelude::*;
use rdma_rw_rs::sys::bindings::{self, ib_sig_attrs, ib_sig_domain};

/// The bytes that one tuple protects.
pub const BLOCK: usize = 512;
/// The bytes of a tuple.
pub const TUPLE: usize = 8;

const APPLICATION: u16 = 0x1234;

/// CRC-16/T10-DIF, bit by bit.
pub fn guard(data: &[u8]) -> u16 {
    data.iter().fold(0, |crc, &byte| {
        let shift = |crc: u16, _| (crc << 1) ^ if crc & 0x8000 != 0 { 0x8bb7 } else { 0 };
        (0..8).fold(crc ^ (u16::from(byte) << 8), shift)
    })
}

/// The blocks of `data` with their tuples between them, and the tuples alone.
pub fn protect(first_reference: u32, data: &[u8]) -> Result<(KVVec<u8>, KVVec<u8>)> {
    let (mut wire, mut tuples) = (KVVec::new(), KVVec::new());
    for (index, block) in data.chunks(BLOCK).enumerate() {
        let reference = first_reference.wrapping_add(index as u32);
        tuples.extend_from_slice(&guard(block).to_be_bytes(), GFP_KERNEL)?;
        tuples.extend_from_slice(&APPLICATION.to_be_bytes(), GFP_KERNEL)?;
        tuples.extend_from_slice(&reference.to_be_bytes(), GFP_KERNEL)?;
        wire.extend_from_slice(block, GFP_KERNEL)?;
        wire.extend_from_slice(&tuples[index * TUPLE..], GFP_KERNEL)?;
    }
    Ok((wire, tuples))
}

fn domain(first_reference: u32, protected: bool) -> ib_sig_domain {
    let mut domain = zeroed::<ib_sig_domain>();
    if protected {
        domain.sig_type = bindings::IB_SIG_TYPE_T10_DIF;
        // SAFETY: The union has one member.
        *unsafe { domain.sig.dif.as_mut() } = bindings::ib_t10_dif_domain {
            pi_interval: BLOCK as u16,
            app_tag: APPLICATION,
            ref_tag: first_reference,
            ref_remap: true,
            app_escape: true,
            apptag_check_mask: u16::MAX,
            ..zeroed()
        };
    }
    domain
}

/// Says whether the memory and the wire have [`protect`]'s tuples, and what of them is checked.
pub fn attrs(first_reference: u32, memory: bool, wire: bool, check_mask: u8) -> ib_sig_attrs {
    ib_sig_attrs {
        check_mask,
        mem: domain(first_reference, memory),
        wire: domain(first_reference, wire),
        meta_length: 0,
    }
}
