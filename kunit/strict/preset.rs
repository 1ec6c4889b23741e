// SPDX-License-Identifier: GPL-2.0

//! The devices that the `devices` parameter asks for, and their counts in debugfs.

use kernel::{debugfs, fmt, prelude::*, str::CString};

use crate::{bindings, Device, Dma, Profile};

pub(crate) struct Presets {
    _devices: KVec<Pin<KBox<debugfs::File<Device>>>>,
    _directory: debugfs::Dir,
}

impl Presets {
    pub(crate) fn from_parameter() -> Result<Self> {
        // SAFETY: The parameter is a C string, and read-only once the module is loaded.
        let parameter = unsafe { CStr::from_char_ptr(bindings::strict_devices_parameter()) };
        let directory = debugfs::Dir::new(c"rdma_strict");
        let mut devices = KVec::new();
        for description in parameter.to_str()?.split_terminator(',') {
            let device = create(description)
                .inspect_err(|error| pr_err!("cannot create {description}: {error:?}\n"))?;
            let name = CString::try_from(device.name())?;
            let file = directory.read_callback_file(&name, Ok::<_, Error>(device), &report);
            devices.push(KBox::pin_init(file, GFP_KERNEL)?, GFP_KERNEL)?;
        }
        Ok(Self {
            _devices: devices,
            _directory: directory,
        })
    }
}

/// Takes `PROFILE[:DMA[:NETDEV]]`.
fn create(description: &str) -> Result<Device> {
    let mut fields = description.splitn(3, ':');
    let name = fields.next();
    let profile = Profile::ALL.iter().find(|known| Some(known.name) == name);
    let profile = profile.ok_or(EINVAL)?;
    let dma = match fields.next() {
        None | Some("virtual") => Dma::Virtual,
        Some("direct") => Dma::Direct,
        Some("iommu") => Dma::Iommu,
        Some(_) => return Err(EINVAL),
    };
    match fields.next() {
        None => Device::new(profile, dma),
        Some(netdev) => Device::on_netdev(profile, dma, &CString::try_from_fmt(fmt!("{netdev}"))?),
    }
}

fn report(device: &Device, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    for (name, value) in device.counts().named() {
        writeln!(out, "{name} {value}")?;
    }
    match device.last_violation() {
        Some(rule) => writeln!(out, "last_violation {rule:?}"),
        None => writeln!(out, "last_violation none"),
    }
}
