// SPDX-License-Identifier: GPL-2.0

//! A pool on a device that goes through bounce buffers. The guest must have `swiotlb=force`.

use crate::{
    relay::{pool, relay, removal_leaves_buffers_as_they_are},
    service::{config, remove, strict, Service},
};
use kernel::prelude::*;
use rdma_fixture::{conn::STRICT, ensure, ensure_eq};
use rdma_strict::{Dma, Profile};

#[kunit_tests(bounced_pool)]
mod tests {
    use super::*;

    #[test]
    fn each_transfer_sees_the_latest_bytes() -> Result {
        for profile in [Profile::MLX5, Profile::QEDR_IWARP] {
            let device = strict(&profile, Dma::Direct)?;
            ensure!(relay(STRICT, false, Some(&device))? > 0);
            remove(device)?;
        }
        Ok(())
    }

    #[test]
    fn a_buffer_holds_no_bounce_buffer() -> Result {
        let device = strict(&Profile::MLX5, Dma::Direct)?;
        let service = Service::new(STRICT, &config())?;
        let (buffers, before) = (service.queue.buffers(&pool(1 << 20)?)?, device.counts());
        let _buffer = buffers.get(65536)?;
        ensure_eq!(device.counts().mappings, before.mappings);
        service.stop()?;
        remove(device)
    }

    #[test]
    fn removing_the_device_copies_nothing_back() -> Result {
        removal_leaves_buffers_as_they_are(Dma::Direct)
    }
}
