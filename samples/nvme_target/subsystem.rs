// SPDX-License-Identifier: GPL-2.0

//! What all queues share: the namespace, and which I/O queues belong to which controller.

use crate::{
    command::{Op, Status},
    name::Nqn,
    namespace::Namespace,
    settings::Access,
};
use kernel::sync::{
    atomic::{Atomic, Relaxed},
    new_mutex, Mutex,
};
use rdma_rw_rs::{conn::Queue, prelude::*};

pub(crate) const MAX_DEPTH: u16 = 128;
pub(crate) const MAX_IO_QUEUES: u16 = 64;
const MAX_CONTROLLERS: usize = 16;

struct Controller {
    id: u16,
    /// `Some` while it is enabled, and takes I/O queues of that host.
    host: Option<Nqn>,
    io_queues: KVec<(u16, Queue<Op>)>,
}

#[pin_data]
pub(crate) struct Subsystem {
    pub(crate) nqn: Nqn,
    pub(crate) namespace: Namespace,
    pub(crate) access: Access,
    /// Not zero once the log has named a caller that was turned away.
    has_explained: Atomic<i32>,
    /// With the last ID that was given out.
    #[pin]
    controllers: Mutex<(KVec<Controller>, u16)>,
}

impl Subsystem {
    pub(crate) fn new(nqn: Nqn, namespace: Namespace, access: Access) -> impl PinInit<Self, Error> {
        try_pin_init!(Self {
            nqn,
            namespace,
            access,
            has_explained: Atomic::new(0),
            controllers <- new_mutex!((KVec::with_capacity(MAX_CONTROLLERS, GFP_KERNEL)?, 0)),
        })
    }

    /// Only the first is logged, or a caller could fill the log.
    pub(crate) fn is_first_refusal(&self) -> bool {
        self.has_explained.xchg(1, Relaxed) == 0
    }

    /// Returns the ID, or `None` if there are too many.
    pub(crate) fn add_controller(&self) -> Option<u16> {
        let (controllers, last) = &mut *self.controllers.lock();
        let is_free = |id: &u16| controllers.iter().all(|other| other.id != *id);
        // The IDs from 0xfff0 on are reserved.
        let id = (1..0xfff0).cycle().skip((*last).into()).find(is_free)?;
        let controller = Controller {
            id,
            host: None,
            io_queues: KVec::new(),
        };
        *last = id;
        controllers
            .push_within_capacity(controller)
            .ok()
            .map(|()| id)
    }

    pub(crate) fn remove_controller(&self, id: u16) {
        self.set_host(id, None);
        self.controllers
            .lock()
            .0
            .retain(|controller| controller.id != id);
    }

    /// Enables a controller for a host. `None` disables it, which ends its I/O queues.
    pub(crate) fn set_host(&self, id: u16, host: Option<Nqn>) {
        if let Some(controller) = self.controllers.lock().0.iter_mut().find(|c| c.id == id) {
            controller.host = host;
            if host.is_none() {
                controller
                    .io_queues
                    .drain_all()
                    .for_each(|(_, queue)| queue.disconnect());
            }
        }
    }

    pub(crate) fn add_io_queue(
        &self,
        id: u16,
        host: &Nqn,
        qid: u16,
        queue: &Queue<Op>,
    ) -> Result<(), Status> {
        let controllers = &mut self.controllers.lock().0;
        let found = controllers
            .iter_mut()
            .find(|c| c.id == id && c.host.as_ref() == Some(host));
        let queues = &mut found.ok_or(Status::ConnectParameter)?.io_queues;
        queues.retain(|(_, other)| other.error().is_none());
        Status::Sequence.unless(queues.iter().all(|(other, _)| *other != qid))?;
        queues
            .push((qid, queue.clone()), GFP_KERNEL)
            .map_err(|_| Status::Internal)
    }
}
