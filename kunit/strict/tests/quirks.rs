// SPDX-License-Identifier: GPL-2.0

//! The quirks that profiles take from particular drivers.

use kernel::{interrupt::local_interrupt_disable, page::PAGE_SIZE, prelude::*};
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::sys::bindings::{self, scatterlist};
use rdma_strict::{Fault, Profile, Rule};

use crate::{bed::*, mr::Mr, wr::Wr};

const PAGE: u32 = PAGE_SIZE as u32;

#[kunit_tests(rdma_strict_quirks)]
mod tests {
    use super::*;

    #[test]
    fn mapping_needs_a_caller_that_may_sleep() -> Result {
        with(ROCE, |t| {
            let mr = Mr::over(&t.pair.local, t.near(0, 8))?;
            let (mut entry, no_offset) = (scatterlist::default(), core::ptr::null_mut());
            let interrupts_off = local_interrupt_disable();
            // SAFETY: The MR is alive, and the list has one entry.
            let status =
                unsafe { bindings::ib_map_mr_sg(mr.as_raw(), &mut entry, 1, no_offset, PAGE) };
            drop(interrupts_off);
            ensure_eq!(
                (status, t.device.last_violation()),
                (EINVAL.to_errno(), Some(Rule::MapAtomic))
            );
            Ok(())
        })
    }

    #[test]
    fn an_overfilled_mr_is_counted() -> Result {
        with(ROCE, |t| {
            let mr = Mr::new(&t.pair.local, 2)?;
            for (pages, overflows) in [(2, 0), (3, 1)] {
                mr.map(&[t.near(0, pages * PAGE)], 0)?;
                ensure_eq!(t.device.counts().mr_overflows, overflows);
            }
            Ok(())
        })
    }

    #[test]
    fn a_long_page_list_is_good_for_one_post() -> Result {
        let profile = Profile {
            swaps_page_lists_past: 1,
            ..ROCE
        };
        with(profile, |t| {
            let mr = Mr::new(&t.pair.local, 2)?;
            let chain = || {
                [
                    Wr::invalidate(mr.key()),
                    Wr::register(&mr, 0),
                    Wr::write(mr.span(), t.far(0, 0)),
                ]
            };
            mr.map(&[t.near(0, PAGE)], 0)?;
            t.passes(&chain())?;
            t.passes(&chain())?;
            for _twice in 0..2 {
                mr.map(&[t.near(0, 2 * PAGE)], 0)?;
                t.passes(&chain())?;
            }
            ensure!(t.run(&chain())? != bindings::IB_WC_SUCCESS);
            ensure_eq!(t.device.last_violation(), Some(Rule::Unmapped));
            Ok(())
        })
    }

    #[test]
    fn a_full_queue_is_blamed_on_the_head() -> Result {
        with(Profile::ERDMA, |t| {
            t.device.fail_after(Fault::Post, 1);
            let posted = t.post(&[t.write().signalled(), t.write()])?;
            ensure_eq!(posted.refused, Some((ENOMEM, 0)));
            posted.dones[0].succeeds()
        })
    }

    #[test]
    fn a_message_is_no_longer_than_the_port_says() -> Result {
        with(
            Profile {
                max_message: 64,
                ..ROCE
            },
            |t| {
                t.passes(&[t.write()])?;
                t.refuses(
                    Wr::write(t.near(0, 65), t.far(0, 0)),
                    EINVAL,
                    Rule::MessageSize,
                )
            },
        )
    }
}
