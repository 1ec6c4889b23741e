// SPDX-License-Identifier: GPL-2.0

//! How long a RoCE requester tries again, when its peer has no receive or does not answer.

use kernel::time::{Instant, Monotonic};

use super::{request::Operation, State};
use crate::bindings::{IB_QPS_INIT, IB_QPS_RESET};

const RETRIES_WITHOUT_END: u8 = 7;

/// The attributes of these names. A QP that was given none never tries again.
#[derive(Clone, Copy, Default)]
pub(crate) struct Retries {
    pub(crate) timeout: Option<u8>,
    pub(crate) retry_cnt: u8,
    pub(crate) rnr_retry: u8,
    pub(crate) min_rnr_timer: u8,
}

#[derive(Clone, Copy, PartialEq)]
enum Obstacle {
    NoAnswer,
    /// With the responder's `min_rnr_timer`.
    NoReceive(u8),
}

/// What holds up the first WR of a send queue.
#[derive(Clone, Copy)]
pub(super) struct Stall {
    obstacle: Obstacle,
    since: Instant<Monotonic>,
}

/// The microseconds that an RNR NAK asks for. Code 0 is the longest, as if it were 32.
fn rnr_delay(code: u8) -> i64 {
    match code % 32 {
        0 => 10 << 16,
        1 => 10,
        even if even % 2 == 0 => 10 << (even / 2),
        odd => 15 << (odd / 2),
    }
}

impl Retries {
    /// In microseconds.
    fn patience(&self, obstacle: Obstacle) -> i64 {
        match (obstacle, self.timeout) {
            (Obstacle::NoAnswer, None) => 0,
            (Obstacle::NoAnswer, Some(0)) => i64::MAX,
            (Obstacle::NoAnswer, Some(code)) => {
                (4096 << (code % 32)) / 1000 * (i64::from(self.retry_cnt) + 1)
            }
            (Obstacle::NoReceive(_), _) if self.rnr_retry >= RETRIES_WITHOUT_END => i64::MAX,
            (Obstacle::NoReceive(code), _) => rnr_delay(code) * i64::from(self.rnr_retry),
        }
    }
}

impl State {
    /// A peer that has failed or is gone is none: it will never answer, so nothing waits for it.
    fn obstacle(&mut self, number: u32, operation: &Operation) -> Option<Obstacle> {
        if self.profile.is_iwarp() || !operation.needs_peer() {
            return None;
        }
        let peer_number = self.qps.get(number)?.peer?;
        let peer = self.qps.get(peer_number)?;
        if !self.port.is_up || matches!(peer.state, IB_QPS_RESET | IB_QPS_INIT) {
            return Some(Obstacle::NoAnswer);
        }
        let lack = Obstacle::NoReceive(peer.retries.min_rnr_timer);
        let needs_receive = operation.takes_receive() && peer.is_connected_to(number);
        (needs_receive && !self.has_receive(peer_number)).then_some(lack)
    }

    /// Whether a QP's first WR is to be tried later. Once it is out of retries, it executes and
    /// fails.
    pub(super) fn retries_later(&mut self, number: u32, operation: &Operation) -> bool {
        let obstacle = self.obstacle(number, operation);
        let Some(qp) = self.qps.get(number) else {
            return false;
        };
        let earlier = qp.stall.take();
        let Some(obstacle) = obstacle else {
            return false;
        };
        let stall = earlier.filter(|stall| stall.obstacle == obstacle);
        let stall = stall.unwrap_or_else(|| {
            self.counts.rnr_naks += u64::from(obstacle != Obstacle::NoAnswer);
            let since = Instant::now();
            Stall { obstacle, since }
        });
        if stall.since.elapsed().as_micros_ceil() < qp.retries.patience(obstacle) {
            qp.stall = Some(stall);
            self.wakes.retry = true;
        }
        qp.stall.is_some()
    }
}
