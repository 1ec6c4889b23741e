// SPDX-License-Identifier: GPL-2.0

//! The event-driven interface: servers, clients and batches.

use crate::{recorder::*, rig::*};
use core::net::SocketAddr;
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{Arc, Completion},
    time::Delta,
};
use rdma_fixture::{ensure, ensure_eq};
use rdma_rw_rs::conn::{
    Access, Batch, Buffer, Connection, Frozen, Listener, Protocol, Queue, Received, Server,
};
use rdma_strict::Timing;

const MESSAGE: Call = Call::Received { immediate: None };

fn frozen(parts: &[usize], seed: u8) -> Result<Frozen> {
    Ok(buffer(parts, seed)?.freeze()?)
}

/// Stays in its callback until it is let go.
struct Slow {
    recorder: Recorder,
    let_go: Arc<Completion>,
}

impl Protocol for Slow {
    type Op = u32;

    fn received(&mut self, queue: &Queue<u32>, message: Received<'_>) {
        self.recorder.received(queue, message);
        self.let_go.wait_for_completion();
    }

    fn done(&mut self, _: &Queue<u32>, _: u32, _: Buffer, _: Result) {}
}

#[kunit_tests(conn_callbacks)]
mod tests {
    use super::*;

    #[test]
    fn a_server_accepts_rejects_and_stops() -> Result {
        everywhere(0, |address| {
            let served = Log::new()?;
            let log = served.clone();
            let server = Server::start(SocketAddr::new(address, 0), move |request| {
                let mut config = tiny();
                config.private_data = b"welcome";
                let _ = match request.private_data().starts_with(b"friend") {
                    true => request.accept(&config, Recorder(log.clone())).map(|_| ()),
                    false => request.reject(b"who?"),
                };
            })?;
            let (address, mut config) = (server.address(), tiny());
            let (_stranger, log) = connect(address, &config)?;
            ensure!(log
                .expect(Call::Closed(ECONNREFUSED))?
                .bytes
                .starts_with(b"who?"));

            config.private_data = b"friend";
            let (client, log) = connect(address, &config)?;
            ensure!(log.expect(Call::Established)?.bytes.starts_with(b"welcome"));
            ensure!(served
                .expect(Call::Established)?
                .bytes
                .starts_with(b"friend"));
            client.post(Batch::new(1).send(b"ping"))?;
            ensure_eq!(served.expect(MESSAGE)?.bytes.as_slice(), b"ping");
            log.expect(Call::Done(1, Ok(())))?;

            server.stop();
            served.is_over(ESHUTDOWN)?;
            // The closure has let go of its clone, and the address is free.
            ensure!(Arc::into_unique_or_drop(served).is_some());
            Listener::bind(address)?.close();
            log.expect(Call::Closed(ECONNRESET))?;
            ensure_eq!(
                error_of(client.post(Batch::new(2).send(b""))),
                Some(ENOTCONN)
            );
            Ok(())
        })
    }

    #[test]
    fn stopping_waits_for_a_callback_that_is_running() -> Result {
        let device = strict()?;
        let (log, let_go) = (Log::new()?, Arc::pin_init(Completion::new(), GFP_KERNEL)?);
        let shared = (log.clone(), let_go.clone());
        let server = Server::start(SocketAddr::new(STRICT, 0), move |request| {
            let (recorder, let_go) = (Recorder(shared.0.clone()), shared.1.clone());
            let _ = request.accept(&tiny(), Slow { recorder, let_go });
        })?;
        let connection = Connection::connect(server.address(), &tiny(), LONG)?;
        connection.send(b"stay", LONG)?;
        log.expect(MESSAGE)?;
        // The peer sees the end only once stopping has begun.
        let release = move || {
            let _ = connection.wait_closed(LONG);
            let_go.complete_all();
        };
        let last = race(release, || {
            server.stop();
            log.try_next()
        })?;
        ensure_eq!(last.map(|record| record.call), Some(Call::Dropped));
        remove(device, 0)
    }

    #[test]
    fn a_batch_writes_shared_sources_to_several_regions_and_replies() -> Result {
        const LEN: usize = 2 * PAGE_SIZE + 107;
        everywhere(0, |address| {
            let ends = Mixed::new(address, &config())?;
            let sink = ends.expose(buffer(&[100, 2 * PAGE_SIZE, 7], 9)?, Access::Write)?;
            let (whole, regions) = (frozen(&[LEN], 1)?, sink.regions());
            ensure_eq!(regions.len(), 2);
            let sources = [whole.slice(0..5)?, whole.slice(5..5)?, whole.slice(5..LEN)?];
            let short = ends.client.post(Batch::write(1, &sources, &regions[1..]));
            ensure_eq!(error_of(short), Some(EMSGSIZE));
            let batch = Batch::write(2, &sources, regions).send(b"done");
            ends.client.post(batch.invalidate(regions[1].key))?;
            ensure_eq!(ends.peer.receive(LONG)?.invalidated(), Some(regions[1].key));
            ensure!(holds(&sink.invalidate().wait(LONG)?, LEN, 1));
            ends.log.expect(Call::Done(2, Ok(())))?;
            drop(sources);
            ensure!(whole.thaw().is_some_and(|bytes| holds(&bytes, LEN, 1)));
            Ok(())
        })
    }

    #[test]
    fn a_message_leaves_only_after_the_read_before_it() -> Result {
        const LEN: usize = 2 * PAGE_SIZE + 3;
        everywhere(0, |address| {
            let mut config = config();
            config.transfer_mrs = 3..=3;
            let ends = Mixed::new(address, &config)?;
            let source = ends.expose(buffer(&[3, 2 * PAGE_SIZE], 1)?, Access::Read)?;
            let batch = Batch::read(1, Buffer::new(LEN)?, source.regions()).send(b"read");
            ends.client
                .post(batch.invalidate(source.regions()[1].key))?;
            ensure!(holds(
                &ends.log.expect(Call::Done(1, Ok(())))?.buffer,
                LEN,
                1
            ));
            ensure_eq!(&*ends.peer.receive(LONG)?, b"read");
            Ok(())
        })
    }

    #[test]
    fn a_payload_changes_hands_and_shows_no_earlier_bytes() -> Result {
        everywhere(0, |address| {
            let mut config = tiny();
            (config.max_message, config.max_payload) = (4, 2 * PAGE_SIZE);
            let log = Log::new()?;
            let (theirs, settings) = (log.clone(), config.clone());
            let server = Server::start(SocketAddr::new(address, 0), move |request| {
                let _ = request.accept(&settings, Recorder(theirs.clone()));
            })?;
            let (client, sent) = connect(server.address(), &config)?;
            sent.expect(Call::Established)?;
            log.expect(Call::Established)?;
            // The receive and its spare take turns, so each is reused after it was left full.
            for (header, len) in [
                (b"keep", 2 * PAGE_SIZE),
                (b"keep", 9),
                (b"swap", 5),
                (b"hole", 6),
                (b"take", 7),
                (b"take", PAGE_SIZE + 1),
            ] {
                client.post(
                    Batch::new(1)
                        .send(header)
                        .payload(&[frozen(&[len], len as u8)?]),
                )?;
                sent.expect(Call::Done(1, Ok(())))?;
                let mut record = log.expect(MESSAGE)?;
                ensure_eq!(record.bytes.as_slice(), header);
                if header != b"keep" {
                    ensure!(holds(&record.buffer, len, len as u8));
                    record.buffer.resize(2 * PAGE_SIZE)?;
                    ensure!(record
                        .buffer
                        .chunks_from(len)
                        .flatten()
                        .all(|&byte| byte == 0));
                }
            }
            let scattered = [frozen(&[1; 16], 1)?];
            ensure_eq!(
                error_of(client.post(Batch::new(2).payload(&scattered))),
                Some(E2BIG)
            );
            server.stop();
            Ok(())
        })
    }

    #[test]
    fn immediate_data_comes_with_a_send_or_a_write() -> Result {
        let ends = Mixed::new(RXE, &tiny())?;
        let sink = ends.expose(Buffer::new(50)?, Access::Write)?;
        ends.client
            .post(Batch::new(1).send(b"secret").immediate(0x0102_0304))?;
        let message = ends.peer.receive(LONG)?;
        ensure_eq!(
            (&*message, message.immediate()),
            (b"secret".as_slice(), Some(0x0102_0304))
        );
        ends.client
            .post(Batch::write(2, &[frozen(&[50], 1)?], sink.regions()).immediate(7))?;
        let message = ends.peer.receive(LONG)?;
        ensure_eq!((message.len(), message.immediate()), (0, Some(7)));
        ensure!(holds(&sink.invalidate().wait(LONG)?, 50, 1));
        let both = ends.client.post(Batch::new(3).immediate(1).invalidate(1));
        ensure_eq!(
            [error_of(both), error_of(ends.client.post(Batch::new(4)))],
            [Some(EINVAL); 2]
        );

        let iwarp = Mixed::new(SIW, &tiny())?;
        ensure_eq!(
            error_of(iwarp.client.post(Batch::new(5).immediate(1))),
            Some(EOPNOTSUPP)
        );
        Ok(())
    }

    #[test]
    fn a_full_queue_returns_everything_and_says_when_to_go_on() -> Result {
        let device = strict()?;
        let mut config = config();
        config.send_queue = 3;
        let ends = Mixed::new(STRICT, &config)?;
        let source = ends.expose(buffer(&[50], 1)?, Access::Read)?;
        device.set_timing(Timing::Paused);
        ends.client.post(Batch::new(1).send(b"ahead"))?;
        let refused = ends
            .client
            .post(Batch::read(2, buffer(&[50], 2)?, source.regions()));
        let refused = refused.err().ok_or(EEXIST)?;
        ensure!(refused.error == EAGAIN && refused.op == 2 && holds(&refused.memory, 50, 2));
        device.set_timing(Timing::Deferred);
        ends.log.expect(Call::Done(1, Ok(())))?;
        ends.log.expect(Call::Ready)?;
        ends.client
            .post(Batch::read(refused.op, refused.memory, source.regions()))?;
        ensure!(holds(
            &ends.log.expect(Call::Done(2, Ok(())))?.buffer,
            50,
            1
        ));
        ends.client.stop();
        ends.log.is_over(ESHUTDOWN)?;
        remove(device, 0)
    }

    #[test]
    fn a_registration_comes_back_through_the_callback() -> Result {
        everywhere(0, |address| {
            let ends = Mixed::new(address, &tiny())?;
            let sink = ends.client.register(Buffer::new(50)?, Access::Write)?;
            let (second, region) = (
                ends.client.register(Buffer::new(1)?, Access::Read),
                sink.regions()[0],
            );
            ensure_eq!(error_of(second), Some(EAGAIN));
            ends.client.post(Batch::new(1).send(b"keys"))?;
            ends.log.expect(Call::Done(1, Ok(())))?;
            ends.log.expect(Call::Ready)?;
            ends.peer.receive(LONG)?;
            drop(ends.peer.write(buffer(&[50], 1)?, region, LONG)?);
            ends.peer
                .send_and_invalidate(b"written", region.key, LONG)?;
            ends.log.expect(MESSAGE)?;
            // No request is needed, so no completion prompts the callback.
            ends.client.invalidate(2, sink)?;
            ensure!(holds(
                &ends.log.expect(Call::Done(2, Ok(())))?.buffer,
                50,
                1
            ));

            let foreign = ends.peer.register(buffer(&[5], 3)?, Access::Read, LONG)?;
            let refused = ends.client.invalidate(3, foreign).err().ok_or(EEXIST)?;
            ensure!(
                refused.error == EINVAL && holds(&refused.memory.invalidate().wait(LONG)?, 5, 3)
            );
            Ok(())
        })
    }

    #[test]
    fn device_removal_ends_every_operation_and_the_listening() -> Result {
        let device = strict()?;
        let server = Server::start(SocketAddr::new(STRICT, 0), |_| {})?;
        let ends = Mixed::new(STRICT, &config())?;
        let source = ends.expose(Buffer::new(50)?, Access::Read)?;
        device.set_timing(Timing::Paused);
        ends.client
            .post(Batch::read(1, buffer(&[50], 2)?, source.regions()))?;
        remove(device, 0)?;
        ensure!(holds(
            &ends.log.expect(Call::Done(1, Err(ECONNRESET)))?.buffer,
            50,
            2
        ));
        ensure!(matches!(
            ends.log.next()?.call,
            Call::Closed(ENODEV | ECONNRESET)
        ));
        eventually(|| server.error() == Some(ENODEV))?;
        server.stop();
        Ok(())
    }

    #[test]
    fn only_the_last_timer_counts_and_none_outlives_the_connection() -> Result {
        let device = strict()?;
        let ends = Mixed::new(STRICT, &tiny())?;
        ends.client.set_timer(Delta::from_secs(3600));
        ends.client.set_timer(Delta::from_millis(1));
        ends.log.expect(Call::Timer)?;
        ends.client.set_timer(Delta::from_secs(3600));
        ends.client.stop();
        ends.log.is_over(ESHUTDOWN)?;
        remove(device, 0)
    }
}
