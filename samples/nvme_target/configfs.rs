// SPDX-License-Identifier: GPL-2.0

//! `/sys/kernel/config/rdma_nvme_target`, with a directory for each disk that is served.

use crate::{
    name::{Nqn, DISCOVERY_NQN, RAM_NQN},
    namespace::Namespace,
    service::Service,
    settings::{refuse, Settings},
};
use core::fmt::{self, Write};
use kernel::{
    configfs::{AttributeOperations, Group, GroupOperations, Subsystem},
    configfs_attrs,
    page::PAGE_SIZE,
    str::{kstrtobool_bytes, Formatter},
    sync::{new_mutex, Mutex},
};
use rdma_rw_rs::prelude::*;

// On Linux 7.2 `configfs_attrs!` needs the crate's `THIS_MODULE`, which 7.3 does not have.
#[allow(unused_imports)]
use crate::*;

#[pin_data]
pub(crate) struct Root {}

pub(crate) fn register() -> impl PinInit<Subsystem<Root>, Error> {
    let item_type = configfs_attrs! {
        container: Subsystem<Root>,
        data: Root,
        child: Directory,
        attributes: [],
    };
    Subsystem::new(c"rdma_nvme_target", item_type, try_pin_init!(Root {}))
}

#[vtable]
impl GroupOperations for Root {
    type Child = Directory;

    fn make_group(&self, name: &CStr) -> Result<impl PinInit<Group<Directory>, Error>> {
        let item_type = configfs_attrs! {
            container: Group<Directory>,
            data: Directory,
            attributes: [device: 0, addresses: 1, hosts: 2, pool_mib: 3, enable: 4],
        };
        let text = name.to_bytes();
        let is_free = text != DISCOVERY_NQN && text != RAM_NQN;
        let expected = "an unused NQN, such as nqn.2026-12.org.example:disk1";
        let nqn = Nqn::new(text).ok().filter(|_| is_free);
        let nqn = nqn.ok_or_else(|| refuse(text, expected))?;
        let directory = try_pin_init!(Directory {
            nqn,
            state <- new_mutex!(State { settings: Settings::new(), service: None }),
        });
        Ok(Group::new(name.try_into()?, item_type, directory))
    }
}

struct State {
    settings: Settings,
    /// `Some` while it is enabled.
    service: Option<Service>,
}

/// One subsystem, whose NQN is the directory's name. Removing the directory stops it.
#[pin_data]
pub(crate) struct Directory {
    nqn: Nqn,
    #[pin]
    state: Mutex<State>,
}

impl Directory {
    fn show(
        &self,
        page: &mut [u8],
        show: impl FnOnce(&State, &mut dyn Write) -> fmt::Result,
    ) -> Result<usize> {
        let mut out = Formatter::new(page);
        show(&self.state.lock(), &mut out)?;
        Ok(out.bytes_written())
    }

    fn store(&self, text: &[u8], set: fn(&mut Settings, &[u8]) -> Result) -> Result {
        let mut state = self.state.lock();
        match text.trim_ascii() {
            // A shell writes an empty line by itself.
            [] => Ok(()),
            _ if state.service.is_some() => {
                pr_err!("write 0 to \"enable\" before changing a setting\n");
                Err(EBUSY)
            }
            text => set(&mut state.settings, text),
        }
    }

    fn enable(&self, text: &[u8]) -> Result {
        let (state, text) = (&mut *self.state.lock(), text.trim_ascii());
        if text.is_empty() {
            return Ok(());
        }
        if !kstrtobool_bytes(text).map_err(|_| refuse(text, "0 or 1"))? {
            state.service = None;
        } else if state.service.is_none() {
            let (device, access) = state.settings.complete()?;
            let namespace = Namespace::on_disk(device, &self.nqn, state.settings.pool_mib)?;
            state.service = Some(Service::start(self.nqn, namespace, access)?);
        }
        Ok(())
    }
}

/// Attribute `$id` is one of the [`Settings`].
macro_rules! setting {
    ($id:literal, $show:ident, $set:ident) => {
        #[vtable]
        impl AttributeOperations<$id> for Directory {
            type Data = Self;

            fn show(this: &Self, page: &mut [u8; PAGE_SIZE]) -> Result<usize> {
                this.show(page, |state, out| state.settings.$show(out))
            }

            fn store(this: &Self, text: &[u8]) -> Result {
                this.store(text, Settings::$set)
            }
        }
    };
}

setting!(0, show_device, set_device);
setting!(1, show_addresses, set_addresses);
setting!(2, show_hosts, set_hosts);
setting!(3, show_pool_mib, set_pool_mib);

#[vtable]
impl AttributeOperations<4> for Directory {
    type Data = Self;

    fn show(this: &Self, page: &mut [u8; PAGE_SIZE]) -> Result<usize> {
        this.show(page, |state, out| {
            writeln!(out, "{}", u8::from(state.service.is_some()))
        })
    }

    fn store(this: &Self, text: &[u8]) -> Result {
        this.enable(text)
    }
}
