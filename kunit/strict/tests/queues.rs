// SPDX-License-Identifier: GPL-2.0

//! Queue sizes, QP states, SEND and flushing.

use kernel::{prelude::*, sync::Arc};
use rdma_fixture::{ensure, ensure_eq, Options, Pair};
use rdma_rw_rs::sys::bindings::{self, IB_WC_SUCCESS as SUCCESS, IB_WC_WR_FLUSH_ERR as FLUSHED};
use rdma_strict::{Device, Dma, Profile, Rule, Timing};

use crate::{
    bed::*,
    mr::Mr,
    wr::{self, Span, Wr},
};

fn sized(max_send_wr: u32) -> Options {
    Options {
        max_send_wr,
        max_recv_wr: 1,
        max_rdma_ctxs: 0,
        ..Options::default()
    }
}

fn with_roce(options: Options, test: impl Fn(&Bed<'_>) -> Result) -> Result {
    with_options(ROCE, Dma::Direct, options, &test)
}

#[kunit_tests(rdma_strict_queues)]
mod tests {
    use super::*;

    #[test]
    fn a_qp_cannot_exceed_the_profile() -> Result {
        let create = |options| with_roce(options, |_| Ok(()));
        let sges = |count| Options {
            max_send_sge: Some(count),
            ..sized(1)
        };
        ensure_eq!((create(sges(4)), create(sges(5))), (Ok(()), Err(EINVAL)));
        ensure_eq!(
            (create(sized(8192)), create(sized(8193))),
            (Ok(()), Err(EINVAL))
        );
        ensure_eq!(
            create(Options {
                integrity: true,
                ..sized(1)
            }),
            Err(EOPNOTSUPP)
        );
        Ok(())
    }

    #[test]
    fn unsignalled_wrs_hold_their_slots() -> Result {
        with_roce(sized(3), |t| {
            t.device.set_timing(Timing::Immediate);
            t.passes(&[t.write(); 3])?;
            ensure_eq!(t.post(&[t.write(); 4])?.refused, Some((ENOMEM, 3)));
            ensure_eq!(t.device.counts().writes, 6);
            t.refuses(t.write().signalled(), ENOMEM, Rule::SendQueueFull)
        })
    }

    #[test]
    fn a_slot_is_free_once_its_completion_is_polled() -> Result {
        with_roce(sized(1), |t| {
            t.device.set_timing(Timing::Immediate);
            t.device.hold_completions(true);
            let first = t.post(&[t.write().signalled()])?;
            t.refuses(t.write(), ENOMEM, Rule::SendQueueFull)?;
            t.device.hold_completions(false);
            ensure_eq!(first.wait()?, SUCCESS);
            t.passes(&[t.write()])
        })
    }

    #[test]
    fn the_receive_queue_is_exact() -> Result {
        with_roce(sized(1), |t| {
            let first = t.receive(t.far(0, 8))?;
            ensure_eq!(t.receive(t.far(0, 8)).err(), Some(ENOMEM));
            ensure_eq!(t.device.last_violation(), Some(Rule::ReceiveQueueFull));
            t.passes(&[Wr::send(t.near(0, 8))])?;
            first.succeeds()?;
            t.receive(t.far(0, 8)).map(drop)
        })
    }

    #[test]
    fn a_full_cq_overruns() -> Result {
        with_roce(
            Options {
                cq_size: Some(2),
                ..sized(8)
            },
            |t| {
                t.device.set_timing(Timing::Immediate);
                t.device.hold_completions(true);
                t.post(&[t.write().signalled(); 2])?;
                ensure_eq!(t.device.last_violation(), None);
                t.post(&[t.write().signalled()])?;
                ensure_eq!(t.device.last_violation(), Some(Rule::CqOverrun));
                Ok(())
            },
        )
    }

    #[test]
    fn sges_are_limited_by_the_qp_and_for_reads() -> Result {
        let options = Options {
            max_send_sge: Some(3),
            ..sized(4)
        };
        with_options(
            Profile {
                max_sge_rd: 2,
                ..ROCE
            },
            Dma::Direct,
            options,
            &|t| {
                let read = Wr::read(t.near(0, 8), t.far(0, 0));
                t.passes(&[t.write().times(3), read.times(2)])?;
                ensure!(t.agree(0, 8, 8)?);
                t.refuses(t.write().times(4), EINVAL, Rule::SgeCount)?;
                t.refuses(t.write().times(33), EINVAL, Rule::SgeCount)?;
                t.refuses(read.times(3), EINVAL, Rule::SgeCount)
            },
        )
    }

    #[test]
    fn a_message_has_at_most_2_gib() -> Result {
        with(ROCE, |t| {
            let write = |length| Wr::write(t.near(0, length), t.far(0, 0)).times(2);
            t.refuses(write((1 << 30) + 1), EINVAL, Rule::MessageSize)?;
            t.device.set_timing(Timing::Paused);
            ensure_eq!(t.post(&[write(1 << 30)])?.refused, None);
            Ok(())
        })
    }

    #[test]
    fn opcodes_depend_on_the_profile_and_the_qp() -> Result {
        with(Profile::MLX5, |t| {
            let atomic = Wr {
                opcode: bindings::IB_WR_ATOMIC_CMP_AND_SWP,
                ..t.write()
            };
            let protected = Mr::of_type(&t.pair.local, bindings::IB_MR_TYPE_INTEGRITY, 1)?;
            for wr in [
                atomic,
                t.write().with_flags(bindings::IB_SEND_INLINE),
                Wr::read_and_invalidate(t.near(0, 8), t.far(0, 0), 0),
                Wr::register(&protected, 0),
            ] {
                t.refuses(wr, EINVAL, Rule::Opcode)?;
            }
            t.passes(&[t.write()])
        })
    }

    #[test]
    fn a_qp_cannot_go_back() -> Result {
        with(ROCE, |t| {
            t.pair.local.move_to(bindings::IB_QPS_RTS)?;
            ensure_eq!(t.pair.local.move_to(bindings::IB_QPS_RTR), Err(EINVAL));
            ensure_eq!(t.device.last_violation(), Some(Rule::QpState));
            Ok(())
        })
    }

    #[test]
    fn a_read_needs_resources_on_both_sides() -> Result {
        for (on_peer, mask) in [
            (false, bindings::IB_QP_MAX_QP_RD_ATOMIC),
            (true, bindings::IB_QP_MAX_DEST_RD_ATOMIC),
        ] {
            with(ROCE, |t| {
                let read = Wr::read(t.near(0, 8), t.far(0, 0));
                t.passes(&[read])?;
                let side = if on_peer { &t.pair.peer } else { &t.pair.local };
                side.modify(&mut rdma_fixture::zeroed(), mask)?;
                t.breaks(&[read], bindings::IB_WC_REM_INV_REQ_ERR, Rule::ReadDepth)
            })?;
        }
        Ok(())
    }

    #[test]
    fn a_send_needs_a_receive() -> Result {
        with(ROCE, |t| {
            let (received, send) = (t.receive(t.far(10, 5000))?, Wr::send(t.near(3, 4500)));
            t.passes(&[send])?;
            let completion = received.wait()?;
            ensure_eq!(
                (completion.opcode, completion.byte_len),
                (bindings::IB_WC_RECV, 4500)
            );
            ensure!(t.agree(3, 10, 4500)?);
            t.breaks(&[send], bindings::IB_WC_RNR_RETRY_EXC_ERR, Rule::NoReceive)
        })
    }

    #[test]
    fn a_send_fits_its_receive() -> Result {
        with(ROCE, |t| {
            let received = [t.receive(t.far(0, 8))?, t.receive(t.far(0, 8))?];
            t.passes(&[Wr::send(t.near(0, 8))])?;
            let status = bindings::IB_WC_REM_INV_REQ_ERR;
            t.breaks(&[Wr::send(t.near(0, 9))], status, Rule::ReceiveLength)?;
            ensure_eq!(received[1].wait()?.status, bindings::IB_WC_LOC_LEN_ERR);
            Ok(())
        })
    }

    #[test]
    fn an_error_flushes_what_follows() -> Result {
        with(ROCE, |t| {
            let received = t.receive(t.far(0, 8))?;
            let bad = Wr::write(t.near(0, 8), t.far(0, 0).keyed(0));
            let posted = t.post(&[t.write(), bad, t.write()])?;
            ensure_eq!(
                posted.dones[1].wait()?.status,
                bindings::IB_WC_REM_ACCESS_ERR
            );
            ensure_eq!(posted.dones[2].wait()?.status, FLUSHED);
            ensure_eq!((posted.dones[0].count(), t.device.counts().writes), (0, 1));
            ensure_eq!(received.wait()?.status, FLUSHED);
            ensure_eq!(t.post(&[t.write()])?.wait()?, FLUSHED);
            ensure_eq!(t.receive(t.far(0, 8))?.wait()?.status, FLUSHED);
            Ok(())
        })
    }

    #[test]
    fn a_failed_peer_times_out_or_ends_the_stream() -> Result {
        for (profile, status) in [(ROCE, bindings::IB_WC_RETRY_EXC_ERR), (IWARP, FLUSHED)] {
            with(profile, |t| {
                t.pair.peer.move_to(bindings::IB_QPS_ERR)?;
                ensure_eq!(
                    (t.run(&[t.write()])?, t.device.last_violation()),
                    (status, None)
                );
                Ok(())
            })?;
        }
        Ok(())
    }

    #[test]
    fn ib_core_can_drain_a_qp() -> Result {
        with(ROCE, |t| {
            t.device.set_timing(Timing::Paused);
            let posted = t.post(&[t.write()])?;
            // SAFETY: The QP is alive, and its queues and its CQ have room.
            unsafe { bindings::ib_drain_qp(t.pair.local.qp()) };
            ensure_eq!((posted.dones[0].count(), posted.wait()?), (1, FLUSHED));
            Ok(())
        })
    }

    #[test]
    fn a_new_qp_takes_no_wrs() -> Result {
        let device = Arc::new(Device::new(&ROCE, Dma::Direct)?, GFP_KERNEL)?;
        let side = Pair::unconnected(&device, &sized(1))?.local;
        let dones = [side.done()?];
        // SAFETY: The device checks DMA, and the side made the `Done`.
        let (send, receive) = unsafe {
            (
                || wr::post(&side, &[Wr::send(Span::default())], &dones),
                || side.post_recv(&[], &dones[0]),
            )
        };
        ensure_eq!((send()?, receive()), (Some((EINVAL, 0)), Err(EINVAL)));
        side.move_to(bindings::IB_QPS_INIT)?;
        ensure_eq!((send()?, receive()), (Some((EINVAL, 0)), Ok(())));
        ensure_eq!(
            (device.last_violation(), device.counts().violations),
            (Some(Rule::QpState), 3)
        );
        Ok(())
    }
}
