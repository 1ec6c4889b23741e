// SPDX-License-Identifier: GPL-2.0

//! rdma_cm on a RoCE profile, and mlx5's send queues. `strict-roce` runs the kernel's consumers.

use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq, Options, Pair, Provider};
use rdma_strict::{Device, Dma, Profile};

use crate::ib_core;

#[kunit_tests(rdma_strict_ib_cm)]
mod tests {
    use super::*;

    #[test]
    fn the_ib_cm_connects_and_disconnects() -> Result {
        let device = Device::on_netdev(&Profile::MLX5, Dma::Iommu, c"strict-net")?;
        for _ in 0..2 {
            let pair = Pair::through_cm([192, 0, 2, 3], &Options::default())?;
            ib_core::moves_right_bytes_on(&pair, 5)?;
        }
        let counts = device.remove();
        // A request, a reply and its acknowledgement for each.
        ensure!(counts.datagrams >= 6 && counts.reads > 0 && counts.writes > 0);
        ensure_eq!((counts.connections, counts.violations), (2, 0));
        ensure_eq!(
            (counts.pds, counts.cqs, counts.qps, counts.mappings),
            (0, 0, 0, 0)
        );
        Ok(())
    }

    #[test]
    fn more_sges_make_mlx5s_send_queue_shorter() -> Result {
        for (sges, integrity, longest) in [(1, false, 8191), (16, false, 4681), (1, true, 4096)] {
            let create = |max_send_wr| {
                let options = Options {
                    max_send_wr,
                    max_send_sge: Some(sges),
                    max_rdma_ctxs: 0,
                    integrity,
                    ..Options::default()
                };
                Pair::new(&Provider::Strict(Profile::MLX5, Dma::Virtual), &options).err()
            };
            ensure_eq!(create(longest), None);
            ensure_eq!(create(longest + 1), (longest != 8191).then_some(ENOMEM));
        }
        Ok(())
    }
}
