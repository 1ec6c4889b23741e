// SPDX-License-Identifier: GPL-2.0

//! Connecting, and being refused.

use crate::rig::*;
use core::{
    net::{Ipv6Addr, SocketAddr},
    ops::RangeInclusive,
};
use kernel::prelude::*;
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::conn::{
    Access, Buffer, Config, Connection, Endpoint, Listener, Namespace, Transport,
};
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
    fn a_bad_config_is_refused_by_the_name_of_its_field() -> Result {
        type Spoiler = fn(&mut Config<'_>);
        let cases: [(Spoiler, &str, Error); 12] = [
            (|it| it.receives = 0, "receives", EINVAL),
            (|it| it.max_message = usize::MAX, "max_message", EINVAL),
            (
                |it| it.transfer_mrs = RangeInclusive::new(2, 1),
                "transfer_mrs.start",
                EINVAL,
            ),
            (
                |it| it.private_data = &[0; 256],
                "private_data.len",
                EMSGSIZE,
            ),
            (|it| it.retry_count = 8, "retry_count", EINVAL),
            (|it| it.rnr_retry_count = 8, "rnr_retry_count", EINVAL),
            (|it| it.mr_depth = 0, "mr_depth", EINVAL),
            (|it| it.max_payload = usize::MAX, "max_payload", E2BIG),
            (
                |it| it.completion_vector = Some(u32::MAX),
                "completion_vector",
                E2BIG,
            ),
            (|it| it.send_queue = u32::MAX, "send_queue", E2BIG),
            (
                |it| it.transfer_mrs = 0..=u32::MAX,
                "transfer_mrs.end",
                E2BIG,
            ),
            (
                |it| it.registration_mrs = 0..=u32::MAX,
                "registration_mrs.end",
                E2BIG,
            ),
        ];
        everywhere(0, |address| {
            for (spoil, field, error) in cases {
                let mut config = tiny();
                spoil(&mut config);
                let endpoint = Endpoint::resolve(SocketAddr::new(address, 1), LONG)?;
                let bad = config.check(endpoint.limits()).err().ok_or(EEXIST)?;
                ensure!(
                    bad.field == field && !bad.range.contains(&bad.value),
                    "{bad}"
                );
                ensure_eq!(
                    [Some(bad.error), error_of(endpoint.connect(&config))],
                    [Some(error); 2]
                );
            }
            Ok(())
        })
    }

    #[test]
    fn each_limit_can_be_had_and_no_more() -> Result {
        everywhere(0, |address| {
            let limits = *Endpoint::resolve(SocketAddr::new(address, 1), LONG)?.limits();
            let mut most = Config::default();
            (most.send_queue, most.receives) = (limits.send_queue, limits.receives);
            (most.max_payload, most.transfer_mrs) = (limits.payload, 0..=limits.mrs);
            most.private_data = &[0; 255][..limits.private_data];
            most.check(&limits)?;
            most.send_queue += 1;
            let range = most.check(&limits).err().map(|bad| bad.range);
            ensure_eq!(range, Some(1..=limits.send_queue as usize));
            Ok(())
        })
    }

    #[test]
    fn the_longest_send_queue_that_is_offered_fits_mlx5() -> Result {
        let in_disguise = Profile {
            driver_id: Profile::QEDR_ROCE.driver_id,
            ..Profile::MLX5
        };
        for (profile, longest, error) in [
            (Profile::MLX5, 4616, None),
            (in_disguise, 8127, Some(ENOMEM)),
        ] {
            let device = Device::on_netdev(&profile, Dma::Direct, c"strict-net")?;
            let endpoint = Endpoint::resolve(SocketAddr::new(STRICT, 1), LONG)?;
            let mut config = Config::default();
            config.send_queue = endpoint.limits().send_queue;
            ensure_eq!(
                (config.send_queue, error_of(endpoint.connect(&config))),
                (longest, error)
            );
            remove(device, 0)?;
        }
        Ok(())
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

    #[test]
    fn the_most_private_data_arrives_and_more_is_refused() -> Result {
        const BYTES: [u8; 256] = [7; 256];
        for (address, request, reject) in [(RXE, 56, 148), (SIW, 251, 251)] {
            let listener = Listener::bind(SocketAddr::new(address, 0))?;
            let mut config = tiny();
            config.private_data = &BYTES[..=request];
            let refused = Connection::connect(listener.address(), &config, LONG);
            ensure_eq!(error_of(refused), Some(EMSGSIZE));
            config.private_data = &BYTES[..request];
            for (len, outcome, arrives) in
                [(reject, Ok(()), reject), (reject + 1, Err(EMSGSIZE), 0)]
            {
                let connecting = Endpoint::resolve(listener.address(), LONG)?.connect(&config)?;
                let incoming = listener.next(LONG)?;
                ensure!(incoming.private_data().starts_with(config.private_data));
                ensure_eq!(incoming.reject(&BYTES[..len]), outcome);
                let ending = connecting.answer(LONG).err().ok_or(EEXIST)?;
                let sevens = ending.private_data().iter().filter(|&&byte| byte == 7);
                ensure_eq!((ending.error, sevens.count()), (ECONNREFUSED, arrives));
            }
        }
        Ok(())
    }

    #[test]
    fn one_listener_serves_both_families_and_knows_the_path() -> Result {
        let listener = Listener::bind(SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), 0))?;
        let v6 = |last| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last).into();
        let (roce, iwarp, namespace) = (Transport::Roce, Transport::Iwarp, Namespace::current()?);
        for (port, (address, transport)) in
            (1001..).zip([(RXE, roce), (v6(1), roce), (SIW, iwarp), (v6(2), iwarp)])
        {
            let [from, to] =
                [port, listener.address().port()].map(|port| SocketAddr::new(address, port));
            let connecting =
                Endpoint::resolve_in(&namespace, Some(from), to, LONG)?.connect(&tiny())?;
            let passive = listener.accept(&tiny(), LONG)?;
            let active = connecting.established(LONG)?;
            for (path, local, peer) in [(active.path(), from, to), (passive.path(), to, from)] {
                let plain = |address: SocketAddr| (address.ip(), address.port());
                ensure_eq!([path.local, path.peer].map(plain), [local, peer].map(plain));
                ensure!(path.transport == transport && path.namespace == namespace);
            }
        }
        Ok(())
    }

    #[test]
    fn a_read_that_the_peer_would_not_answer_is_refused() -> Result {
        let mut deaf = config();
        deaf.responder_resources = 0;
        // An accepting siw raises its resources, so there only the other side can have none.
        for (address, active_is_deaf) in [(RXE, false), (RXE, true), (SIW, true)] {
            let listener = Listener::bind(SocketAddr::new(address, 0))?;
            let [active, passive] = [active_is_deaf, !active_is_deaf].map(|is_deaf| {
                if is_deaf {
                    deaf.clone()
                } else {
                    config()
                }
            });
            let connecting = Endpoint::resolve(listener.address(), LONG)?.connect(&active)?;
            let passive = listener.accept(&passive, LONG)?;
            let active = connecting.established(LONG)?;
            let (owner, peer) = if active_is_deaf {
                (active, passive)
            } else {
                (passive, active)
            };
            let pair = Pair { owner, peer };
            let (_source, region) = pair.expose(Buffer::new(8)?, Access::Read)?;
            ensure_eq!(error_of(pair.peer.read(region, LONG)), Some(EOPNOTSUPP));

            let pair = Pair {
                owner: pair.peer,
                peer: pair.owner,
            };
            let (_source, region) = pair.expose(buffer(&[8], 1)?, Access::Read)?;
            ensure!(holds(&pair.peer.read(region, LONG)?.wait(LONG)?, 8, 1));
        }
        Ok(())
    }

    #[test]
    fn without_rnr_retries_a_message_too_many_ends_the_connection() -> Result {
        let mut config = tiny();
        config.rnr_retry_count = 0;
        let pair = Pair::new(RXE, &config)?;
        pair.owner.send(b"fits", LONG)?;
        pair.owner.send(b"finds no receive", LONG)?;
        pair.owner.wait_closed(LONG)?;
        ensure_eq!(pair.owner.error(), Some(ENOBUFS));
        Ok(())
    }
}
