// SPDX-License-Identifier: GPL-2.0

//! A service's life: clients that start in the background, closes that deliver, and servers that
//! wind down or come back.

use crate::{recorder::*, rig::*};
use core::net::{IpAddr, Ipv4Addr, SocketAddr};
use kernel::{
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        Arc,
    },
    time::{Delta, Instant, Monotonic},
};
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::conn::{Batch, Client, Config, Connection, Endpoint, Listener, Server, Transport};
use rdma_strict::Timing;

const MESSAGE: Call = Call::Received { immediate: None };
const NEVER: Delta = Delta::from_nanos(i64::MAX);

fn start(to: SocketAddr, after: Delta, config: &Config<'_>) -> Result<(Client<u32>, Arc<Log>)> {
    let log = Log::new()?;
    Ok((
        Client::start(to, after, config, Recorder(log.clone()))?,
        log,
    ))
}

fn serve(address: IpAddr) -> Result<(Server, Arc<Log>)> {
    let log = Log::new()?;
    let theirs = log.clone();
    let server = Server::start(SocketAddr::new(address, 0), move |request| {
        let _ = request.accept(&config(), Recorder(theirs.clone()));
    })?;
    Ok((server, log))
}

#[kunit_tests(conn_services)]
mod tests {
    use super::*;

    #[test]
    fn a_client_connects_after_its_delay_and_then_knows_its_path() -> Result {
        everywhere(0, |address| {
            let (server, served) = serve(address)?;
            let (mut config, delay) = (tiny(), Delta::from_millis(300));
            config.private_data = b"friend";
            let began = Instant::<Monotonic>::now();
            let (client, log) = start(server.address(), delay, &config)?;
            ensure!(served
                .expect(Call::Established)?
                .bytes
                .starts_with(b"friend"));
            ensure!(began.elapsed() >= delay);
            log.expect(Call::Established)?;
            let path = client.path();
            ensure!(
                path.local.ip() == address && path.local.port() != 0,
                "{path:?}"
            );
            ensure!(path.transport != Transport::Unknown && client.limits().receives > 0);
            client.post(Batch::new(1).send(b"ping"))?;
            ensure_eq!(served.expect(MESSAGE)?.bytes.as_slice(), b"ping");
            Ok(())
        })
    }

    #[test]
    fn a_client_that_is_stopped_during_its_delay_never_calls() -> Result {
        let listener = Listener::bind(SocketAddr::new(RXE, 0))?;
        let (client, log) = start(listener.address(), NEVER, &tiny())?;
        ensure_eq!(client.path().transport, Transport::Unknown);
        ensure_eq!(
            error_of(client.post(Batch::new(1).send(b"early"))),
            Some(ENOTCONN)
        );
        client.set_timer(Delta::ZERO);
        log.expect(Call::Timer)?;
        client.set_timer(NEVER);
        client.stop();
        log.is_over(ESHUTDOWN)?;
        ensure_eq!(error_of(listener.next(BRIEF)), Some(ETIMEDOUT));
        Ok(())
    }

    #[test]
    fn every_failure_to_connect_reaches_closed_on_every_device() -> Result {
        let fails_with = |(_client, log): (Client<u32>, Arc<Log>), error| -> Result {
            log.expect(Call::Closed(error))?;
            log.expect(Call::Dropped).map(drop)
        };
        let mut bad = tiny();
        bad.receives = 0;
        everywhere(0, |address| {
            let nobody = SocketAddr::new(address, 1);
            fails_with(start(nobody, Delta::ZERO, &tiny())?, ECONNREFUSED)?;
            fails_with(connect(nobody, &tiny())?, ECONNREFUSED)?;
            fails_with(start(nobody, Delta::ZERO, &bad)?, EINVAL)?;
            ensure_eq!(error_of(connect(nobody, &bad)), Some(EINVAL));
            Ok(())
        })?;
        let unroutable = SocketAddr::from((Ipv4Addr::new(203, 0, 113, 1), 1));
        let error = error_of(Endpoint::resolve(unroutable, LONG)).ok_or(EEXIST)?;
        fails_with(start(unroutable, Delta::ZERO, &tiny())?, error)
    }

    #[test]
    fn a_timer_ends_an_attempt_that_gets_no_answer() -> Result {
        everywhere(0, |address| {
            for is_attached in [false, true] {
                let listener = Listener::bind(SocketAddr::new(address, 0))?;
                let (client, log) = match is_attached {
                    true => connect(listener.address(), &tiny())?,
                    false => start(listener.address(), Delta::ZERO, &tiny())?,
                };
                let unanswered = listener.next(LONG)?;
                client.set_timer(BRIEF);
                log.expect(Call::Timer)?;
                client.disconnect();
                // iWARP cannot withdraw a request, so there teardown waits for the driver's time-out.
                let _kept = (address == RXE).then_some(unanswered);
                log.expect(Call::Closed(ESHUTDOWN))?;
            }
            Ok(())
        })
    }

    #[test]
    fn a_close_delivers_what_was_posted() -> Result {
        everywhere(0, |address| {
            let (server, served) = serve(address)?;
            let (client, log) = connect(server.address(), &config())?;
            log.expect(Call::Established)?;
            for op in 0..3 {
                client.post(Batch::new(op).send(b"last words"))?;
            }
            client.close(LONG);
            ensure_eq!(
                error_of(client.post(Batch::new(3).send(b"late"))),
                Some(ENOTCONN)
            );
            for op in 0..3 {
                log.expect(Call::Done(op, Ok(())))?;
            }
            log.expect(Call::Closed(ESHUTDOWN))?;
            for call in [
                Call::Established,
                MESSAGE,
                MESSAGE,
                MESSAGE,
                Call::Closed(ECONNRESET),
            ] {
                served.expect(call)?;
            }

            // The side that accepted does the same, and has the peer's word when it returns.
            let Pair { owner, peer } = Pair::new(address, &tiny())?;
            owner.send(b"hello", LONG)?;
            peer.receive(LONG)?;
            peer.send(b"bye", LONG)?;
            peer.close(LONG)?;
            ensure_eq!(&*owner.receive(LONG)?, b"bye");
            Ok(())
        })
    }

    #[test]
    fn a_close_that_cannot_be_sure_says_so() -> Result {
        let device = strict()?;
        // With READs paused the message completes, which on iWARP proves nothing.
        for timing in [Timing::Paused, Timing::ReadsPaused] {
            let pair = Pair::new(STRICT, &tiny())?;
            device.set_timing(timing);
            pair.owner.send(b"stuck", LONG)?;
            ensure_eq!(pair.owner.close(BRIEF), Err(ETIMEDOUT), "{timing:?}");
            device.set_timing(Timing::Deferred);
        }
        let pair = Pair::new(STRICT, &tiny())?;
        pair.close()?;
        ensure_eq!(pair.peer.close(LONG), Err(ECONNRESET));
        remove(device, 0)
    }

    #[test]
    fn a_server_stops_listening_and_lets_its_connections_finish() -> Result {
        everywhere(0, |address| {
            let (server, served) = serve(address)?;
            let [first, second] =
                [(); 2].map(|()| Connection::connect(server.address(), &tiny(), LONG));
            let (first, second) = (first?, second?);
            served.expect(Call::Established)?;
            served.expect(Call::Established)?;
            server.stop_listening();
            ensure_eq!(server.error(), Some(ESHUTDOWN));
            let late = Connection::connect(server.address(), &tiny(), LONG);
            ensure_eq!(error_of(late), Some(ECONNREFUSED));
            Listener::bind(server.address())?.close();

            first.send(b"still here", LONG)?;
            served.expect(MESSAGE)?;
            first.disconnect();
            served.expect(Call::Closed(ECONNRESET))?;
            served.expect(Call::Dropped)?;
            ensure_eq!(server.wait_closed(BRIEF), Err(ETIMEDOUT));
            // On one device the last ends by itself, and on the others `stop` ends it.
            if address == RXE {
                drop(second);
                server.wait_closed(LONG)?;
                return served.is_over(ECONNRESET);
            }
            server.stop();
            served.is_over(ESHUTDOWN)
        })
    }

    #[test]
    fn a_server_tells_of_its_lost_device_and_listens_again() -> Result {
        let device = strict()?;
        let (server, served) = serve(STRICT)?;
        let heard = Arc::new(Atomic::new(1), GFP_KERNEL)?;
        let theirs = heard.clone();
        server.watch(move |error| theirs.store(error.map_or(0, Error::to_errno), Relaxed))?;
        remove(device, 0)?;
        eventually(|| heard.load(Relaxed) == ENODEV.to_errno())?;
        ensure_eq!(server.error(), Some(ENODEV));

        let device = strict()?;
        eventually(|| heard.load(Relaxed) == 0)?;
        ensure_eq!(server.error(), None);
        let connection = Connection::connect(server.address(), &tiny(), LONG)?;
        connection.send(b"again", LONG)?;
        served.expect(Call::Established)?;
        served.expect(MESSAGE)?;

        // Stopping it during an outage leaves no timer, and drops the closure.
        remove(device, 0)?;
        eventually(|| heard.load(Relaxed) == ENODEV.to_errno())?;
        server.stop();
        ensure!(Arc::into_unique_or_drop(heard).is_some());
        Ok(())
    }
}
