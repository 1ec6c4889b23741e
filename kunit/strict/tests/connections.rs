// SPDX-License-Identifier: GPL-2.0

//! rdma_cm on an iWARP profile. `strict-ulp` runs the kernel's consumers through it.

use kernel::{prelude::*, sync::Arc};
use rdma_fixture::{ensure, ensure_eq, Options, Pair};
use rdma_strict::{Device, Dma, Profile};

use crate::{endpoint::Endpoint, ib_core};

/// The script that loads the tests creates this netdev.
const NETDEV: &CStr = c"strict-net";
const HOST: [u8; 4] = [192, 0, 2, 3];

/// Two QPs on a device that has a connection manager.
fn manageable_pair() -> Result<Pair> {
    let device = Device::on_netdev(&Profile::CXGB4, Dma::Virtual, NETDEV)?;
    Pair::on(&Arc::new(device, GFP_KERNEL)?, &Options::default())
}

#[kunit_tests(rdma_strict_connections)]
mod tests {
    use super::*;

    #[test]
    fn rdma_cm_connects_and_disconnects() -> Result {
        let device = Device::on_netdev(&Profile::CXGB4, Dma::Iommu, NETDEV)?;
        for _ in 0..2 {
            ib_core::moves_right_bytes_on(&Pair::through_cm(HOST, &Options::default())?, 5)?;
        }
        let counts = device.remove();
        ensure!(counts.reads > 0 && counts.writes > 0);
        ensure_eq!(
            (counts.qps, counts.mrs, counts.mappings, counts.violations),
            (0, 0, 0, 0)
        );
        ensure_eq!(
            Pair::through_cm(HOST, &Options::default()).err(),
            Some(ENODEV)
        );
        Ok(())
    }

    #[test]
    fn rdma_cm_reaches_a_device_without_fast_registration() -> Result {
        let device = Device::on_netdev(&Profile::NO_FAST_REG_IWARP, Dma::Virtual, NETDEV)?;
        let connect = |max_rdma_ctxs| {
            Pair::through_cm(
                HOST,
                &Options {
                    max_rdma_ctxs,
                    ..Options::default()
                },
            )
        };
        ensure_eq!(connect(1).err(), Some(EOPNOTSUPP));
        let _pair = connect(0)?;
        ensure_eq!(device.counts().qps, 2);
        Ok(())
    }

    #[test]
    fn a_device_binds_only_to_a_netdev_that_exists() -> Result {
        ensure_eq!(
            Device::on_netdev(&Profile::CXGB4, Dma::Virtual, c"none").err(),
            Some(ENODEV)
        );
        Ok(())
    }

    #[test]
    fn a_request_is_refused_or_rejected() -> Result {
        let pair = manageable_pair()?;
        let listener = Endpoint::new(&pair.peer, 1)?;
        listener.listen()?;
        let (astray, rejected) = (
            Endpoint::new(&pair.local, 2)?,
            Endpoint::new(&pair.local, 1)?,
        );
        astray.connect()?;
        ensure_eq!(astray.reply()?, (Err(ECONNREFUSED), None));
        rejected.connect()?;
        listener.reject(42)?;
        ensure_eq!(rejected.reply()?, (Err(ECONNREFUSED), Some(42)));
        Ok(())
    }

    #[test]
    fn an_unanswered_request_ends() -> Result {
        let pair = manageable_pair()?;
        for (port, error) in [(1, ETIMEDOUT), (2, ECONNRESET)] {
            let (listener, active) = (
                Endpoint::new(&pair.peer, port)?,
                Endpoint::new(&pair.local, port)?,
            );
            listener.listen()?;
            active.connect()?;
            if error == ECONNRESET {
                pair.strict().ok_or(ENODEV)?.flush();
            }
            ensure_eq!(active.reply()?, (Err(error), None));
            ensure_eq!(listener.reject(0), Err(ECONNRESET));
        }
        Ok(())
    }
}
