// SPDX-License-Identifier: GPL-2.0

//! Giving a connection to a protocol.

use super::queue::{Protocol, Queue};
use crate::{
    conn::{
        cm::endpoint::Endpoint,
        config::Config,
        engine::Event,
        inner::Inner,
        route::Route,
        runtime::{self, Group},
    },
    prelude::*,
};
use kernel::sync::Arc;

/// Has the connection call the protocol, which it takes only if this succeeds. One that is turned
/// away must be dropped outside the connection's locks. Call within [`Inner::with_cm`].
///
/// Once nothing can fail any more, `keep` makes a value that lives until the last callback.
pub(super) fn attach<P: Protocol, T: Send + 'static>(
    inner: &Arc<Inner>,
    route: &Route,
    group: Option<Group>,
    protocol: &mut Option<P>,
    keep: impl FnOnce() -> T,
) -> Result<(Queue<P::Op>, Group)> {
    // This is compiled into the same module as the calls of `P` and the code that drops it.
    let code = Queue::call::<P> as fn(_, _, _) as usize;
    let (queue, place) = (Queue::new(inner, route)?, KBox::new_uninit(GFP_KERNEL)?);
    let ticket = runtime::enter(inner.clone(), code, group)?;
    let mut protocol = protocol.take().ok_or(EINVAL)?;
    let (group, own, kept) = (ticket.group, queue.clone(), keep());
    let callbacks = move |event: Event<'_>| {
        let _kept = &kept;
        own.call(&mut protocol, event);
    };
    let callbacks: KBox<_> = KBox::write(place, callbacks);
    inner.attach(callbacks, ticket);
    Ok((queue, group))
}

impl Endpoint {
    pub(super) fn attach_in<P: Protocol>(
        mut self,
        group: Option<Group>,
        config: &Config<'_>,
        protocol: P,
    ) -> Result<(Queue<P::Op>, Group)> {
        let (inner, mut protocol) = (self.owner.inner.clone(), Some(protocol));
        let hand_over = |route: &Route| attach(&inner, route, group, &mut protocol, || ());
        let attached = self.start(config, true, hand_over)?;
        self.owner.dismiss();
        Ok(attached)
    }
}
