// SPDX-License-Identifier: GPL-2.0

//! What an operator sets for one disk, read from text. Each refusal names its cause in the log.

use crate::name::Nqn;
use core::{
    fmt::{self, Write},
    net::{IpAddr, SocketAddr},
    str,
};
use kernel::str::{BStr, CString};
use rdma_rw_rs::prelude::*;

const DEFAULT_PORT: u16 = 4420;

pub(crate) enum Hosts {
    Any,
    Only(KVec<Nqn>),
}

/// Who reaches a subsystem, and where.
pub(crate) struct Access {
    pub(crate) addresses: KVec<SocketAddr>,
    pub(crate) hosts: Hosts,
    /// Whether callers from other machines are let in.
    pub(crate) allow_remote: bool,
}

impl Access {
    pub(crate) fn allows(&self, host: &Nqn) -> bool {
        match &self.hosts {
            Hosts::Any => true,
            Hosts::Only(hosts) => hosts.contains(host),
        }
    }
}

pub(crate) struct Settings {
    device: Option<CString>,
    addresses: KVec<SocketAddr>,
    hosts: Hosts,
    pub(crate) pool_mib: u32,
}

/// Logs that `text` is not what was `expected`.
pub(crate) fn refuse(text: &[u8], expected: &str) -> Error {
    pr_err!("\"{}\" is not {expected}\n", BStr::from_bytes(text));
    EINVAL
}

/// Parses a list whose entries are separated by commas, spaces or lines.
fn list<T: PartialEq>(text: &[u8], parse: impl Fn(&[u8]) -> Result<T>) -> Result<KVec<T>> {
    let (words, mut list) = (text.split(|&b| b == b',' || b <= b' '), KVec::new());
    for entry in words.filter(|word| !word.is_empty()).map(parse) {
        let entry = entry?;
        if !list.contains(&entry) {
            list.push(entry, GFP_KERNEL)?;
        }
    }
    Ok(list)
}

fn address(word: &[u8]) -> Result<SocketAddr> {
    let text = str::from_utf8(word).unwrap_or_default();
    let bare = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let address = match bare.unwrap_or(text).parse::<IpAddr>() {
        Ok(ip) => Some(SocketAddr::new(ip, DEFAULT_PORT)),
        Err(_) => text.parse().ok().filter(|it: &SocketAddr| it.port() != 0),
    };
    address.ok_or_else(|| refuse(word, "an address such as 192.0.2.1 or [2001:db8::1]:4420"))
}

fn copy<T: Clone>(list: &[T]) -> Result<KVec<T>> {
    let mut copy = KVec::new();
    copy.extend_from_slice(list, GFP_KERNEL)?;
    Ok(copy)
}

impl Settings {
    pub(crate) fn new() -> Self {
        Self {
            device: None,
            addresses: KVec::new(),
            hosts: Hosts::Only(KVec::new()),
            pool_mib: 64,
        }
    }

    pub(crate) fn set_device(&mut self, text: &[u8]) -> Result {
        let path = str::from_utf8(text).ok().filter(|it| it.starts_with('/'));
        let path = path.ok_or_else(|| refuse(text, "an absolute path"))?;
        self.device = Some(CString::try_from_fmt(fmt!("{path}"))?);
        Ok(())
    }

    pub(crate) fn set_addresses(&mut self, text: &[u8]) -> Result {
        self.addresses = list(text, address)?;
        Ok(())
    }

    pub(crate) fn set_hosts(&mut self, text: &[u8]) -> Result {
        let expected = "a host's NQN, which starts with \"nqn.\"; or write only \"any\"";
        let host = |word: &[u8]| Nqn::new(word).map_err(|_| refuse(word, expected));
        self.hosts = match text.eq_ignore_ascii_case(b"any") {
            true => Hosts::Any,
            false => Hosts::Only(list(text, host)?),
        };
        Ok(())
    }

    pub(crate) fn set_pool_mib(&mut self, text: &[u8]) -> Result {
        let mib = str::from_utf8(text).ok().and_then(|it| it.parse().ok());
        let mib = mib.filter(|&mib| mib > 0);
        self.pool_mib = mib.ok_or_else(|| refuse(text, "a number of MiB, from 1 on"))?;
        Ok(())
    }

    pub(crate) fn show_device(&self, out: &mut dyn Write) -> fmt::Result {
        let mut path = self.device.iter().flat_map(|path| path.to_str());
        path.try_for_each(|path| writeln!(out, "{path}"))
    }

    pub(crate) fn show_addresses(&self, out: &mut dyn Write) -> fmt::Result {
        self.addresses
            .iter()
            .try_for_each(|it| writeln!(out, "{it}"))
    }

    pub(crate) fn show_hosts(&self, out: &mut dyn Write) -> fmt::Result {
        let Hosts::Only(hosts) = &self.hosts else {
            return writeln!(out, "any");
        };
        let mut names = hosts.iter().flat_map(|host| str::from_utf8(host.bytes()));
        names.try_for_each(|name| writeln!(out, "{name}"))
    }

    pub(crate) fn show_pool_mib(&self, out: &mut dyn Write) -> fmt::Result {
        writeln!(out, "{}", self.pool_mib)
    }

    /// The disk's path and who may reach it. Fails if a setting is missing.
    pub(crate) fn complete(&self) -> Result<(&CStr, Access)> {
        let missing = |name: &str| {
            pr_err!("write \"{name}\" before \"enable\"\n");
            EINVAL
        };
        let device = self.device.as_ref().ok_or_else(|| missing("device"))?;
        if self.addresses.is_empty() {
            return Err(missing("addresses"));
        }
        let hosts = match &self.hosts {
            Hosts::Any => Hosts::Any,
            Hosts::Only(hosts) if hosts.is_empty() => return Err(missing("hosts")),
            Hosts::Only(hosts) => Hosts::Only(copy(hosts)?),
        };
        let access = Access {
            addresses: copy(&self.addresses)?,
            hosts,
            allow_remote: true,
        };
        Ok((device, access))
    }
}
