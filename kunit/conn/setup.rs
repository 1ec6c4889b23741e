// SPDX-License-Identifier: GPL-2.0

//! Connecting, and being refused.

use crate::rig::*;
use core::{net::SocketAddr, ops::RangeInclusive};
use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::conn::{Access, Config, Connection, Endpoint, Listener};
use rdma_strict::{Device, Dma, Profile};

#[kunit_tests(conn_setup)]
mod tests {
    use super::*;

    #[test]
    fn private_data_crosses_both_ways() -> Result {
        everywhere(0, |address| {
            let listener = Listener::bind(SocketAddr::new(address, 0))?;
            let mut config = tiny();
            config.private_data = b"ping";
            let caller = Endpoint::resolve(listener.address(), LONG)?.connect(&config)?;
            let call = listener.next(LONG)?;
            ensure!(call.private_data().starts_with(b"ping"));
            config.private_data = b"pong";
            let callee = call.connect(&config)?.established(LONG)?;
            ensure!(callee.private_data().starts_with(b"ping"));
            ensure!(caller
                .established(LONG)?
                .private_data()
                .starts_with(b"pong"));
            Ok(())
        })
    }

    #[test]
    fn a_dropped_call_and_a_closed_listener_refuse() -> Result {
        for address in [RXE, SIW] {
            let listener = Listener::bind(SocketAddr::new(address, 0))?;
            let address = listener.address();
            ensure_eq!(error_of(listener.next(BRIEF)), Some(ETIMEDOUT));
            ensure_eq!(error_of(Listener::bind(address)), Some(EADDRINUSE));
            let caller = Endpoint::resolve(address, LONG)?.connect(&tiny())?;
            drop(listener.next(LONG)?);
            ensure_eq!(error_of(caller.established(LONG)), Some(ECONNREFUSED));
            listener.close();
            let late = Connection::connect(address, &tiny(), LONG);
            ensure_eq!(error_of(late), Some(ECONNREFUSED));
        }
        Ok(())
    }

    #[test]
    fn a_bad_config_is_refused() -> Result {
        type Spoiler = fn(&mut Config<'_>);
        let cases: [(Spoiler, Error); 6] = [
            (|config| config.receives = 0, EINVAL),
            (|config| config.max_message = usize::MAX, EINVAL),
            (
                |config| config.transfer_mrs = RangeInclusive::new(2, 1),
                EINVAL,
            ),
            (|config| config.private_data = &[0; 256], EINVAL),
            (|config| config.send_queue = u32::MAX, E2BIG),
            (|config| config.registration_mrs = 0..=u32::MAX, E2BIG),
        ];
        everywhere(0, |address| {
            for (spoil, error) in cases {
                let mut config = tiny();
                spoil(&mut config);
                let endpoint = Endpoint::resolve(SocketAddr::new(address, 1), LONG)?;
                ensure_eq!(error_of(endpoint.connect(&config)), Some(error));
            }
            Ok(())
        })
    }

    #[test]
    fn a_device_without_fast_registration_only_sends() -> Result {
        let device = Device::on_netdev(&Profile::NO_FAST_REG_IWARP, Dma::Direct, c"strict-net")?;
        ensure_eq!(error_of(Pair::new(STRICT, &tiny())), Some(EOPNOTSUPP));
        let Pair { owner, peer } = Pair::new(STRICT, &config())?;
        ensure_eq!(owner.limits().mr_depth, 0);
        let refused = owner.register(buffer(&[9], 1)?, Access::Read, LONG).err();
        ensure!(refused.is_some_and(|r| r.error == EOPNOTSUPP && holds(&r.buffer, 9, 1)));
        owner.send(b"still works", LONG)?;
        ensure_eq!(&*peer.receive(LONG)?, b"still works");
        remove(device, 0)
    }
}
