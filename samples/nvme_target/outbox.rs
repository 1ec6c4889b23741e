// SPDX-License-Identifier: GPL-2.0

//! What a queue posts to its connection, in order and as there is room.
//!
//! An answer is one batch: a WRITE of any data, and the completion, which invalidates the host's key.

use crate::{
    command::{Command, Op, ReplyTo, Status},
    connect::QueueShape,
};
use core::{mem, slice};
use rdma_rw_rs::{
    conn::{Batch, Buffer, Frozen, Queue, Region},
    prelude::*,
};

/// The result of a command that has worked, and the data for the host.
#[derive(Default)]
pub(crate) struct Reply {
    result: u64,
    /// The data is in one of these. Only pages of the namespace in RAM need a list.
    whole: Option<Frozen>,
    parts: KVec<Frozen>,
}

impl Reply {
    pub(crate) fn new(result: u64, data: Buffer) -> Result<Self, Status> {
        let whole = (!data.is_empty()).then(|| data.freeze());
        Ok(Self {
            result,
            whole: whole.transpose().map_err(Error::from)?,
            parts: KVec::new(),
        })
    }

    pub(crate) fn of_parts(parts: KVec<Frozen>) -> Self {
        Self {
            parts,
            ..Self::default()
        }
    }

    fn data(&self) -> &[Frozen] {
        self.whole.as_ref().map_or(&self.parts, slice::from_ref)
    }
}

/// What the send queue had no room for.
enum Step {
    Fetch(Command, Region, Buffer),
    Answer(ReplyTo, Result<Reply, Status>),
}

pub(crate) struct Outbox {
    shape: QueueShape,
    head: u16,
    unanswered: u16,
    /// Oldest first.
    waiting: KVec<Step>,
}

impl Outbox {
    pub(crate) fn new(shape: QueueShape) -> Self {
        Self {
            shape,
            head: 0,
            unanswered: 0,
            waiting: KVec::new(),
        }
    }

    /// Counts a new command. Returns false if the host has gone past the queue's depth.
    pub(crate) fn expect_answer(&mut self) -> bool {
        let has_room = self.unanswered < self.shape.depth;
        self.unanswered += u16::from(has_room);
        has_room
    }

    /// READs a command's data from the host.
    pub(crate) fn fetch(
        &mut self,
        queue: &Queue<Op>,
        command: &Command,
        from: Region,
        sink: Buffer,
    ) {
        if !self.waiting.is_empty() {
            return self.wait(queue, Step::Fetch(*command, from, sink));
        }
        let Ok(op) = KBox::new(*command, GFP_KERNEL).map(Op::Fetch) else {
            return self.answer(queue, command.reply_to(), Err(Status::Internal));
        };
        match queue.post(Batch::read(op, sink, slice::from_ref(&from))) {
            Ok(()) => (),
            Err(it) if it.error == EAGAIN => {
                self.wait(queue, Step::Fetch(*command, from, it.memory))
            }
            // It was refused, perhaps for what the host put into its descriptor.
            Err(_) => self.answer(queue, command.reply_to(), Err(Status::Internal)),
        }
    }

    pub(crate) fn answer(
        &mut self,
        queue: &Queue<Op>,
        to: ReplyTo,
        outcome: Result<Reply, Status>,
    ) {
        let posted = match self.waiting.is_empty() {
            true => self.post_answer(queue, &to, &outcome),
            false => Err(EAGAIN),
        };
        match posted {
            Ok(()) => (),
            Err(EAGAIN) => self.wait(queue, Step::Answer(to, outcome)),
            Err(_) if outcome.is_ok() => self.answer(queue, to, Err(Status::Internal)),
            Err(_) => queue.disconnect(),
        }
    }

    /// Posts what has waited, until the send queue is full again.
    pub(crate) fn resume(&mut self, queue: &Queue<Op>) {
        for step in mem::take(&mut self.waiting) {
            match step {
                Step::Fetch(command, from, sink) => self.fetch(queue, &command, from, sink),
                Step::Answer(to, outcome) => self.answer(queue, to, outcome),
            }
        }
    }

    #[cold]
    fn wait(&mut self, queue: &Queue<Op>, step: Step) {
        if self.waiting.push(step, GFP_KERNEL).is_err() {
            queue.disconnect();
        }
    }

    fn post_answer(
        &mut self,
        queue: &Queue<Op>,
        to: &ReplyTo,
        outcome: &Result<Reply, Status>,
    ) -> Result {
        let (result, data, status) = match outcome {
            Ok(reply) => (reply.result, reply.data(), 0),
            Err(status) => (0, &[][..], status.field()),
        };
        let head = (self.head + 1) % self.shape.depth;
        let (mut completion, fields) = ([0; 16], [head, self.shape.id, to.id, status]);
        completion[..8].copy_from_slice(&result.to_le_bytes());
        completion[8..].copy_from_slice(fields.map(u16::to_le_bytes).as_flattened());

        let key = to.region.filter(|_| to.invalidates).map(|it| it.key);
        let batch = match data {
            [] => Batch::new(()),
            _ => Batch::write((), data, to.region.as_slice()),
        };
        queue.post_detached(batch.send(&completion).invalidate(key))?;
        (self.head, self.unanswered) = (head, self.unanswered - 1);
        Ok(())
    }
}
