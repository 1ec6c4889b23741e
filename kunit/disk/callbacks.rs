// SPDX-License-Identifier: GPL-2.0

//! A disk's requests whose outcomes go to a protocol.

use crate::{
    gate::{Gate, BYTE},
    rig::*,
    service::{config, remove, strict, Service},
};
use kernel::{prelude::*, time::delay::fsleep};
use rdma_fixture::{conn::STRICT, ensure, ensure_eq, eventually};
use rdma_rw_rs::{conn::Buffer, disk::Io};
use rdma_strict::{Dma, Profile};

#[kunit_tests(disk_callbacks)]
mod tests {
    use super::*;

    #[test]
    fn an_outcome_reaches_done_and_a_failure_ends_nothing() -> Result {
        let device = strict(&Profile::CXGB4, Dma::Direct)?;
        let (service, disk) = (Service::new(STRICT, &config())?, open(SMALL)?);
        let (queue, source) = (&service.queue, filled(8192, 6)?.freeze()?);
        disk.post(queue, 1, Io::write_frozen(0, source.clone()))?;
        ensure!(service.success(1)?.is_empty() && source.thaw().is_some());

        disk.post(queue, 2, Io::read(BAD_BLOCK, Buffer::new(512)?))?;
        let (sink, status) = service.outcome(2)?;
        ensure_eq!((sink.len(), status), (512, Err(EIO)));
        let refused = disk.post(queue, 3, Io::read(1, sink)).err().ok_or(EEXIST)?;
        ensure_eq!(
            (refused.error, refused.op, refused.memory.len()),
            (EINVAL, 3, 512)
        );

        disk.post(queue, 4, Io::read(512, refused.memory))?;
        ensure!(holds(&service.success(4)?, 6, 512) && queue.error().is_none());
        service.stop()?;
        remove(device)
    }

    #[test]
    fn a_stuck_request_holds_up_closed_but_not_the_removal_of_the_device() -> Result {
        let device = strict(&Profile::CXGB4, Dma::Direct)?;
        let (service, (gate, disk)) = (Service::new(STRICT, &config())?, Gate::new()?);
        disk.post(&service.queue, 1, Io::read(0, Buffer::new(8192)?))?;
        remove(device)?;
        let late = disk.post(&service.queue, 2, Io::read(65536, Buffer::new(4096)?));
        ensure_eq!(error_of(late), Some(ENOTCONN));
        drop(disk);
        fsleep(BRIEF);
        ensure!(service.log.lock().closed.is_none() && service.log.lock().outcomes.is_empty());

        gate.release(1)?;
        eventually(|| service.log.lock().closed.is_some())?;
        ensure_eq!(service.log.lock().closed, Some(1));
        ensure!(is_all(&service.success(1)?, BYTE));
        service.stop()
    }
}
