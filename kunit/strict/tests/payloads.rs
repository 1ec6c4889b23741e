// SPDX-License-Identifier: GPL-2.0

//! Immediate data, inline data, and damage on the wire.

use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::sys::bindings::{self, IB_SEND_INLINE as INLINE};
use rdma_strict::{Fault, Rule, Timing};

use crate::{
    bed::*,
    extra_qp::{Extras, Qp},
    wr::{Span, Wr},
};

fn with_immediate(wr: Wr<'_>, key: u32) -> Wr<'_> {
    let opcode = match wr.opcode {
        bindings::IB_WR_SEND => bindings::IB_WR_SEND_WITH_IMM,
        _ => bindings::IB_WR_RDMA_WRITE_WITH_IMM,
    };
    Wr { opcode, key, ..wr }
}

fn inlining<'a>(t: &Bed<'a>, max_inline_data: u32) -> Result<(Qp<'a>, Qp<'a>)> {
    let extras = Extras {
        max_inline_data,
        ..Extras::default()
    };
    Qp::connected(t, extras)
}

/// By the CPU's address, and under no key.
fn unmapped(bytes: &[u8]) -> Span {
    Span {
        address: bytes.as_ptr() as u64,
        length: bytes.len() as u32,
        key: 0,
    }
}

#[kunit_tests(rdma_strict_payloads)]
mod tests {
    use super::*;

    #[test]
    fn immediate_data_takes_a_receive() -> Result {
        with(ROCE, |t| {
            let write = with_immediate(Wr::write(t.near(0, 64), t.far(100, 0)), 8);
            for (wr, opcode, place) in [
                (
                    with_immediate(Wr::send(t.near(0, 64)), 7),
                    bindings::IB_WC_RECV,
                    200,
                ),
                (write, bindings::IB_WC_RECV_RDMA_WITH_IMM, 100),
            ] {
                let received = t.receive(t.far(200, 64))?;
                ensure!(!t.agree(0, place, 64)?);
                t.passes(&[wr])?;
                let seen = received.wait()?;
                ensure_eq!(
                    (seen.opcode, seen.byte_len, seen.immediate),
                    (opcode, 64, Some(wr.key))
                );
                ensure!(t.agree(0, place, 64)?);
            }
            t.breaks(&[write], bindings::IB_WC_RNR_RETRY_EXC_ERR, Rule::NoReceive)
        })
    }

    #[test]
    fn iwarp_has_no_immediate_data() -> Result {
        with(IWARP, |t| {
            t.refuses(with_immediate(t.write(), 1), EINVAL, Rule::Opcode)?;
            t.refuses(
                with_immediate(Wr::send(t.near(0, 8)), 1),
                EINVAL,
                Rule::Opcode,
            )
        })
    }

    #[test]
    fn inline_data_is_copied_by_the_post() -> Result {
        with(ROCE, |t| {
            let (local, peer) = inlining(t, 8)?;
            let received = peer.receive(t.far(8, 8))?;
            t.device.set_timing(Timing::Paused);
            let mut bytes = *b"written!";
            local.post(Wr::write(unmapped(&bytes), t.far(0, 0)).with_flags(INLINE))?;
            bytes[..4].copy_from_slice(b"sent");
            local.post(Wr::send(unmapped(&bytes[..4])).with_flags(INLINE))?;
            t.device.set_timing(Timing::Deferred);
            ensure_eq!(received.wait()?.byte_len, 4);
            ensure!(t.remote.to_vec()?.starts_with(b"written!sent"));
            Ok(())
        })
    }

    #[test]
    fn inline_data_is_short_and_the_cpus() -> Result {
        with(ROCE, |t| {
            ensure_eq!(inlining(t, 257).err(), Some(EINVAL));
            let (local, _peer) = inlining(t, 8)?;
            for (wr, error, rule) in [
                (Wr::send(unmapped(&[0; 9])), ENOMEM, Rule::InlineLength),
                (Wr::send(t.near(0, 8)), EINVAL, Rule::InlineAddress),
                (
                    Wr::read(unmapped(&[0; 8]), t.far(0, 0)),
                    EINVAL,
                    Rule::Opcode,
                ),
            ] {
                let refusal = local.post(wr.with_flags(INLINE)).err();
                ensure_eq!(
                    (refusal, t.device.last_violation()),
                    (Some(error), Some(rule))
                );
            }
            Ok(())
        })
    }

    #[test]
    fn corruption_changes_one_transfer_without_an_error() -> Result {
        with(ROCE, |t| {
            t.device.fail_after(Fault::Corruption, 1);
            for is_whole in [true, false, true] {
                t.passes(&[t.write()])?;
                ensure_eq!((t.agree(0, 0, 1)?, t.agree(1, 1, 63)?), (is_whole, true));
            }
            Ok(())
        })
    }
}
