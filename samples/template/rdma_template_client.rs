// SPDX-License-Identifier: GPL-2.0

//! The client of the template. It makes one request after another, and checks each answer. When its
//! connection ends it connects again, and repeats the request that was cut off.

#![forbid(unsafe_code)]

mod wire;

use core::mem;
use kernel::{
    sync::{new_mutex, Arc, Mutex},
    time::Delta,
};
use rdma_rw_rs::{conn::*, prelude::*};
use wire::{Request, BLOCK, SERVER, TIMEOUT};

module! {
    type: Service,
    name: "rdma_template_client",
    description: "Template for a client on rdma_rw_rs",
    license: "GPL v2",
}

const PAUSE: Delta = Delta::from_millis(10);
const FIRST_DELAY_MS: i64 = 50;
const LONGEST_DELAY_MS: i64 = 2000;

/// The present connection or attempt. `None` once the module is going.
type Current = Arc<Mutex<Option<Client<Op>>>>;

enum Op {
    Ask,
    Collect,
}

/// What passes from one connection to the next.
struct Job {
    current: Current,
    block: Frozen,
    sink: Buffer,
    number: u64,
    delay_ms: i64,
}

struct Session {
    job: Job,
    source: Option<Registration>,
    sink: Option<Registration>,
    /// Otherwise the timer is a time-out.
    is_pausing: bool,
}

fn dial(job: Job) -> Result<Client<Op>> {
    let (delay, mut config) = (Delta::from_millis(job.delay_ms), Config::default());
    // One for the source, and one for the sink. So this client never meets `EAGAIN`.
    config.registration_mrs = 2..=2;
    let session = Session {
        job,
        source: None,
        sink: None,
        is_pausing: false,
    };
    let client = Client::start(SERVER, delay, &config, session)?;
    client.set_timer(delay + TIMEOUT);
    Ok(client)
}

impl Session {
    fn ask(&mut self, queue: &Queue<Op>) -> Result {
        queue.set_timer(TIMEOUT);
        let source = match &mut self.source {
            Some(source) => source,
            place => place.insert(queue.register_frozen(&self.job.block)?),
        };
        self.job.sink.resize(BLOCK)?;
        let sink = queue.register(mem::take(&mut self.job.sink), Access::Write)?;
        let (&[source], &[sink]) = (source.regions(), self.sink.insert(sink).regions()) else {
            return Err(E2BIG);
        };
        let request = Request {
            number: self.job.number,
            source,
            sink,
        };
        Ok(queue.post(Batch::new(Op::Ask).send(request.encode().as_mut_bytes()))?)
    }

    fn check(&mut self) -> Result {
        let job = &mut self.job;
        let sent = job.block.chunks().flatten();
        let expected = sent.map(|byte| byte.wrapping_add(job.number as u8));
        if !expected.eq(job.sink.chunks().flatten().copied()) {
            pr_err!("request {} has a wrong answer\n", job.number);
            return Err(EIO);
        }
        if mem::take(&mut job.delay_ms) > 0 || job.number == 1 {
            pr_info!("connected, and request {} is verified\n", job.number);
        }
        job.number += 1;
        Ok(())
    }
}

impl Protocol for Session {
    type Op = Op;

    fn established(&mut self, queue: &Queue<Op>, _private_data: &[u8]) {
        self.ask(queue).unwrap_or_else(|_| queue.disconnect());
    }

    fn received(&mut self, queue: &Queue<Op>, message: Received<'_>) {
        let is_answer = *message == self.job.number.to_le_bytes();
        let Some(sink) = self.sink.take_if(|_| is_answer) else {
            return queue.disconnect();
        };
        // That is refused only if the connection has ended, or memory is short.
        if let Err(refused) = queue.invalidate(Op::Collect, sink) {
            self.sink = Some(refused.memory);
            queue.disconnect();
        }
    }

    fn done(&mut self, queue: &Queue<Op>, op: Op, buffer: Buffer, status: Result) {
        let Op::Collect = op else { return };
        self.job.sink = buffer;
        if status.and_then(|()| self.check()).is_err() {
            return queue.disconnect();
        }
        self.is_pausing = true;
        queue.set_timer(PAUSE);
    }

    fn timer(&mut self, queue: &Queue<Op>) {
        if !mem::take(&mut self.is_pausing) || self.ask(queue).is_err() {
            queue.disconnect();
        }
    }

    fn closed(&mut self, _: &Queue<Op>, ending: &Ending) {
        let job = &mut self.job;
        if job.delay_ms == 0 {
            pr_info!(
                "request {} waits for a connection: {:?}\n",
                job.number,
                ending.error
            );
        }
        let cut_off = self.sink.take().and_then(|sink| sink.reclaim().ok());
        let next = Job {
            current: job.current.clone(),
            block: job.block.clone(),
            sink: cut_off.unwrap_or_else(|| mem::take(&mut job.sink)),
            number: job.number,
            delay_ms: (2 * job.delay_ms).clamp(FIRST_DELAY_MS, LONGEST_DELAY_MS),
        };
        let mut current = job.current.lock();
        if current.is_some() {
            *current = dial(next)
                .inspect_err(|error| pr_err!("giving up: {error:?}\n"))
                .ok();
        }
    }
}

struct Service(Current);

impl kernel::Module for Service {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let mut block = Buffer::new(BLOCK)?;
        for (byte, value) in block.chunks_mut().flatten().zip((0..251).cycle()) {
            *byte = value;
        }
        let current = Arc::pin_init(new_mutex!(None), GFP_KERNEL)?;
        let job = Job {
            current: current.clone(),
            block: block.freeze()?,
            sink: Buffer::default(),
            number: 1,
            delay_ms: 0,
        };
        // Locked first, since `closed` may come before `dial` has returned.
        let mut place = current.lock();
        *place = Some(dial(job)?);
        drop(place);
        Ok(Self(current))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // This ends the connection, and unloading then waits for its last callback.
        *self.0.lock() = None;
    }
}
