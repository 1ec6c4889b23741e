// SPDX-License-Identifier: GPL-2.0

//! `/dev/rdma_rw_check`, whose client is `scripts/lib/admin/check_device.py`.
//!
//! A command makes what it needs, and destroys that before it returns. So a process that is
//! stopped or killed holds nothing of a device.

use crate::{checks, port, port::Port, report::Report, timing};
use core::net::SocketAddr;
use kernel::{
    fs::File,
    ioctl::_IOWR,
    miscdevice::{MiscDevice, MiscDeviceRegistration},
    sync::atomic::{Atomic, Full, Release},
    types::ScopeGuard,
    uaccess::UserSlice,
};
use rdma_rw_rs::{capability::Capability, prelude::*};

const MAGIC: u32 = 0xf7;
const DESCRIBE: u32 = _IOWR::<Exchange>(MAGIC, 0x40);
const CHECK: u32 = _IOWR::<Exchange>(MAGIC, 0x41);
const TIME: u32 = _IOWR::<Exchange>(MAGIC, 0x42);

/// Text that ends in a NUL. The request is a number and an address, as in `3 192.0.2.1:0`, and
/// the reply that replaces it is a [`Report`].
type Exchange = [u8; 1024];

/// One command runs at a time, which bounds the memory and the MRs of all.
static IS_BUSY: Atomic<u32> = Atomic::new(0);

pub(crate) struct Control {
    #[cfg(linux_7_2)]
    _module: rdma_rw_rs::sys::FilePin,
}

fn parse(request: &[u8]) -> Option<(usize, SocketAddr)> {
    let text = CStr::from_bytes_until_nul(request).ok()?.to_str().ok()?;
    let (number, address) = text.split_once(' ')?;
    let mut address: SocketAddr = address.parse().ok()?;
    // No service must find its port taken.
    address.set_port(0);
    Some((number.parse().ok()?, address))
}

fn serve(command: u32, exchange: &mut [u8]) -> Result {
    let (number, address) = parse(exchange).ok_or(EINVAL)?;
    exchange.fill(0);
    let mut report = Report::new(exchange.split_last_mut().ok_or(EINVAL)?.1);
    if command == DESCRIBE {
        return port::describe(address, &mut report);
    }
    let port = Port::at(address)?;
    // Without it the peer would need a key to all of memory.
    if port.mr_pages == 0 {
        return Err(EOPNOTSUPP);
    }
    match command {
        CHECK => checks::run(&port, number, &mut report),
        _ => timing::run(&port, number, &mut report),
    }
}

#[vtable]
impl MiscDevice for Control {
    type Ptr = KBox<Self>;

    fn open(_file: &File, _device: &MiscDeviceRegistration<Self>) -> Result<Self::Ptr> {
        Capability::SysAdmin.require()?;
        let control = Self {
            #[cfg(linux_7_2)]
            _module: rdma_rw_rs::sys::FilePin::new(&crate::THIS_MODULE)?,
        };
        Ok(KBox::new(control, GFP_KERNEL)?)
    }

    fn ioctl(_this: &Self, _file: &File, command: u32, argument: usize) -> Result<isize> {
        if !matches!(command, DESCRIBE | CHECK | TIME) {
            return Err(ENOTTY);
        }
        IS_BUSY.cmpxchg(0, 1, Full).map_err(|_| EBUSY)?;
        let _busy = ScopeGuard::new(|| IS_BUSY.store(0, Release));
        let user = UserSlice::new(UserPtr::from_addr(argument), size_of::<Exchange>());
        let ((reader, mut writer), mut exchange) = (user.reader_writer(), KVec::new());
        reader.read_all(&mut exchange, GFP_KERNEL)?;
        serve(command, &mut exchange)?;
        writer.write_slice(&exchange).map(|()| 0)
    }
}
