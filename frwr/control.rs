// SPDX-License-Identifier: GPL-2.0

//! `/dev/rdma_frwr`. Each open file is one session; `docs/client.md` describes the commands.

use crate::{
    link::Settings,
    roundtrip,
    session::Session,
    transport::Statistics,
    wire::{
        nfs,
        rpc::{self, Credential},
    },
};
use core::{net::SocketAddr, str};
use kernel::{
    fs::{File, Kiocb},
    ioctl::{_IO, _IOR, _IOW, _IOWR},
    iov::{IovIterDest, IovIterSource},
    miscdevice::{MiscDevice, MiscDeviceRegistration},
    sync::{new_mutex, Mutex},
    time::Delta,
    uaccess::UserSlice,
};
use rdma_rw_rs::{capability::Capability, prelude::*};

const MAGIC: u32 = 0xf7;
const OPEN: u32 = _IOWR::<Entry>(MAGIC, 2);
const LIST: u32 = _IO(MAGIC, 3);
const CREATE: u32 = _IOW::<Entry>(MAGIC, 4);
const PUBLISH: u32 = _IOW::<Entry>(MAGIC, 5);
const DISCARD: u32 = _IO(MAGIC, 6);
const STATISTICS: u32 = _IOR::<Statistics>(MAGIC, 7);
const ROUND_TRIP: u32 = _IOWR::<RoundTrip>(MAGIC, 8);
const CONNECT: u32 = _IOW::<Connect>(MAGIC, 9);

const MAX_REQUESTS: u32 = 128;

/// `192.0.2.1:20049` or `[2001:db8::1]:20049`, and a NUL.
type Address = [u8; 64];

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Connect {
    server: Address,
    handle: [u8; nfs::MAX_HANDLE],
    nonce: u64,
    handle_len: u32,
    uid: u32,
    gid: u32,
    requests: u32,
    mr_depth: u32,
    timeout_ms: u32,
    groups: [u32; rpc::MAX_GROUPS],
    group_count: u32,
    reserved: u32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Entry {
    name: [u8; nfs::MAX_NAME + 1],
    size: u64,
    mode: u32,
    reserved: u32,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RoundTrip {
    address: Address,
    report: roundtrip::Report,
}

impl Connect {
    fn session(&self) -> Result<KBox<Session>> {
        let handle = self.handle.get(..self.handle_len as usize).ok_or(EINVAL)?;
        let groups = self.groups.get(..self.group_count as usize).ok_or(EINVAL)?;
        if self.reserved != 0 {
            return Err(EINVAL);
        }
        if !(1..=MAX_REQUESTS).contains(&self.requests) || self.mr_depth.min(self.timeout_ms) == 0 {
            return Err(EINVAL);
        }
        let settings = Settings {
            server: parse_address(&self.server)?,
            credential: Credential::new(self.uid, self.gid, groups)?,
            requests: self.requests,
            mr_depth: self.mr_depth,
            timeout: Delta::from_millis(self.timeout_ms.into()),
            nonce: self.nonce,
        };
        let session = Session::connect(settings, nfs::Handle::new(handle)?);
        KBox::init(session, GFP_KERNEL_ACCOUNT)
    }
}

impl Entry {
    fn name(&self) -> Result<&[u8]> {
        let name = until_nul(&self.name)?;
        if name.is_empty() || name.contains(&b'/') || self.reserved != 0 {
            return Err(EINVAL);
        }
        Ok(name)
    }
}

fn until_nul(bytes: &[u8]) -> Result<&[u8]> {
    let text = CStr::from_bytes_until_nul(bytes).map_err(|_| EINVAL)?;
    Ok(text.to_bytes())
}

fn parse_address(address: &Address) -> Result<SocketAddr> {
    let text = str::from_utf8(until_nul(address)?)?;
    text.parse().map_err(|_| EINVAL)
}

fn copy_in<T: FromBytes + IntoBytes>(argument: UserPtr) -> Result<T> {
    let mut value = T::new_zeroed();
    let mut reader = UserSlice::new(argument, size_of::<T>()).reader();
    reader.read_slice(value.as_mut_bytes())?;
    Ok(value)
}

fn copy_out<T: FromBytes + IntoBytes>(argument: UserPtr, mut value: T) -> Result {
    let mut writer = UserSlice::new(argument, size_of::<T>()).writer();
    writer.write_slice(value.as_mut_bytes())
}

/// Whatever a signal interrupts can be repeated, so that stopping the process does no harm.
fn restartable(error: Error) -> Error {
    match error {
        EINTR => ERESTARTSYS,
        _ => error,
    }
}

#[pin_data]
pub(crate) struct Control {
    /// Boxed, since each move of a session takes its size in stack.
    #[pin]
    session: Mutex<Option<KBox<Session>>>,
    _module: FilePin,
}

#[cfg(linux_7_2)]
use rdma_rw_rs::sys::FilePin;
/// The kernel keeps the module loaded for an open file.
#[cfg(not(linux_7_2))]
struct FilePin;

impl Control {
    /// Does not queue behind another thread, since that wait could not be interrupted.
    fn with_slot<T>(
        &self,
        step: impl FnOnce(&mut Option<KBox<Session>>) -> Result<T>,
    ) -> Result<T> {
        step(&mut *self.session.try_lock().ok_or(EALREADY)?).map_err(restartable)
    }

    fn with_session<T>(&self, step: impl FnOnce(&mut Session) -> Result<T>) -> Result<T> {
        self.with_slot(|slot| step(slot.as_mut().ok_or(ENOTCONN)?))
    }

    fn connect(&self, argument: UserPtr) -> Result {
        self.with_slot(|slot| {
            if slot.is_some() {
                return Err(EISCONN);
            }
            *slot = Some(copy_in::<Connect>(argument)?.session()?);
            Ok(())
        })
    }

    fn command(&self, command: u32, argument: UserPtr) -> Result {
        match command {
            CONNECT => self.connect(argument),
            OPEN => self.with_session(|session| {
                let mut entry: Entry = copy_in(argument)?;
                let attributes = session.open(entry.name()?)?;
                (entry.size, entry.mode) = (attributes.size, attributes.mode);
                copy_out(argument, entry)
            }),
            LIST => self.with_session(|session| {
                session.list();
                Ok(())
            }),
            CREATE => self.with_session(|session| {
                let entry: Entry = copy_in(argument)?;
                session.create(entry.name()?, entry.mode)
            }),
            PUBLISH => self.with_session(|s| s.publish(copy_in::<Entry>(argument)?.name()?)),
            DISCARD => self.with_session(Session::discard),
            STATISTICS => self.with_session(|session| copy_out(argument, session.statistics())),
            ROUND_TRIP => {
                let mut trip: RoundTrip = copy_in(argument)?;
                trip.report = roundtrip::run(parse_address(&trip.address)?).map_err(restartable)?;
                copy_out(argument, trip)
            }
            _ => Err(ENOTTY),
        }
    }
}

#[vtable]
impl MiscDevice for Control {
    type Ptr = Pin<KBox<Self>>;

    fn open(_file: &File, _device: &MiscDeviceRegistration<Self>) -> Result<Self::Ptr> {
        // The caller names its own credential, which gives it the power of an NFS mount.
        Capability::SysAdmin.require()?;
        #[cfg(linux_7_2)]
        let _module = FilePin::new(&crate::THIS_MODULE)?;
        #[cfg(not(linux_7_2))]
        let _module = FilePin;
        let control = pin_init!(Self { session <- new_mutex!(None), _module });
        KBox::pin_init(control, GFP_KERNEL_ACCOUNT)
    }

    fn read_iter(kiocb: Kiocb<'_, Self::Ptr>, to: &mut IovIterDest<'_>) -> Result<usize> {
        if to.is_empty() {
            return Ok(0);
        }
        kiocb.file().with_session(|session| session.read(to))
    }

    fn write_iter(kiocb: Kiocb<'_, Self::Ptr>, from: &mut IovIterSource<'_>) -> Result<usize> {
        if from.is_empty() {
            return Ok(0);
        }
        kiocb.file().with_session(|session| session.write(from))
    }

    fn ioctl(this: Pin<&Self>, _file: &File, command: u32, argument: usize) -> Result<isize> {
        this.command(command, UserPtr::from_addr(argument))?;
        Ok(0)
    }
}
