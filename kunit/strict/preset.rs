// SPDX-License-Identifier: GPL-2.0

//! The devices that the `devices` parameter asks for, and their files in debugfs.

use kernel::{debugfs, fmt, prelude::*, str::CString, uaccess::UserSliceReader};

use crate::{bindings, Device, Dma, Fault, Profile, Timing};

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
            let device = Ok::<_, Error>(device);
            let file = directory.read_write_callback_file(&name, device, &report, &control);
            devices.push(KBox::pin_init(file, GFP_KERNEL)?, GFP_KERNEL)?;
        }
        Ok(Self {
            _devices: devices,
            _directory: directory,
        })
    }
}

/// Takes `PROFILE[@MRS][:DMA[:NETDEV]]`.
fn create(description: &str) -> Result<Device> {
    let mut fields = description.splitn(3, ':');
    let mut first = fields.next().ok_or(EINVAL)?.splitn(2, '@');
    let name = first.next();
    let mut known = Iterator::chain(Profile::ALL.iter(), &Profile::QUIRKY);
    let mut profile = *known.find(|known| Some(known.name) == name).ok_or(EINVAL)?;
    if let Some(max_mr) = first.next() {
        profile.max_mr = max_mr.parse().map_err(|_| EINVAL)?;
    }
    let dma = match fields.next() {
        None | Some("virtual") => Dma::Virtual,
        Some("direct") => Dma::Direct,
        Some("iommu") => Dma::Iommu,
        Some(_) => return Err(EINVAL),
    };
    match fields.next() {
        None => Device::new(&profile, dma),
        Some(netdev) => Device::on_netdev(&profile, dma, &CString::try_from_fmt(fmt!("{netdev}"))?),
    }
}

/// Takes `FAULT PASSES`, `FAULT off`, `pause`, `pause-reads`, `resume` or `fatal`.
fn control(device: &Device, input: &mut UserSliceReader) -> Result {
    let mut buffer = [0; 32];
    let text = buffer.get_mut(..input.len()).ok_or(EINVAL)?;
    input.read_slice(text)?;
    match core::str::from_utf8(text)?.trim() {
        "pause" => device.set_timing(Timing::Paused),
        "pause-reads" => device.set_timing(Timing::ReadsPaused),
        "resume" => device.set_timing(Timing::Deferred),
        "fatal" => device.fail_connections(),
        fault => set_fault(device, fault)?,
    }
    Ok(())
}

fn set_fault(device: &Device, text: &str) -> Result {
    let (name, passes) = text.split_once(' ').ok_or(EINVAL)?;
    let fault = match name {
        "allocation" => Fault::Allocation,
        "dma-mapping" => Fault::DmaMapping,
        "mr-mapping" => Fault::MrMapping,
        "post" => Fault::Post,
        "corruption" => Fault::Corruption,
        "execution" => Fault::Execution,
        _ => return Err(EINVAL),
    };
    match passes {
        "off" => device.cancel(fault),
        count => device.fail_after(fault, count.parse().map_err(|_| EINVAL)?),
    }
    Ok(())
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
