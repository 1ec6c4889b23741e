// SPDX-License-Identifier: GPL-2.0

//! Makes a [`Call`] in the background, at once or after a delay.

use super::call::Call;
use crate::{
    conn::{config::Config, inner::Inner, runtime},
    prelude::*,
};
use kernel::{
    impl_has_hr_timer,
    sync::{Arc, ArcBorrow},
    time::{
        hrtimer::{
            ArcHrTimerHandle, HrTimer, HrTimerCallback, HrTimerCallbackContext, HrTimerPointer,
            HrTimerRestart, RelativeMode,
        },
        Delta, Monotonic,
    },
    workqueue::{impl_has_work, new_work, Work, WorkItem},
};

/// It has work of its own, since the connection's worker must deliver the protocol's timer while
/// this waits for a route or for siw's TCP connection.
#[pin_data]
pub(crate) struct Dialer {
    inner: Arc<Inner>,
    call: Call,
    config: Config<'static>,
    private_data: KVec<u8>,
    #[pin]
    delay: HrTimer<Self>,
    #[pin]
    worker: Work<Self>,
}

impl_has_work! {
    impl HasWork<Self> for Dialer { self.worker }
}

impl_has_hr_timer! {
    impl HasHrTimer<Self> for Dialer {
        mode: RelativeMode<Monotonic>, field: self.delay
    }
}

impl Dialer {
    pub(crate) fn new(inner: &Arc<Inner>, call: Call, config: &Config<'_>) -> Result<Arc<Self>> {
        let mut private_data = KVec::new();
        private_data.extend_from_slice(config.private_data, GFP_KERNEL | __GFP_NOWARN)?;
        let config = Config {
            private_data: &[],
            ..config.clone()
        };
        let init = pin_init!(Self {
            inner: inner.clone(),
            call,
            config,
            private_data,
            delay <- HrTimer::new(),
            worker <- new_work!(),
        });
        Arc::pin_init(init, GFP_KERNEL)
    }

    /// Dropping the result cancels a call that has not begun. One that fails ends the connection.
    pub(crate) fn dial(self: Arc<Self>, after: Delta) -> ArcHrTimerHandle<Self> {
        HrTimerPointer::start(self, after.max(Delta::ZERO))
    }

    fn connect(&self) -> Result {
        let config = Config {
            private_data: &self.private_data,
            ..self.config.clone()
        };
        let mut call = self.call.clone();
        let mut route = call.resolve(&self.inner)?;
        call.connect(&self.inner, &mut route, &config, true)
    }
}

impl HrTimerCallback for Dialer {
    type Pointer<'a> = Arc<Self>;

    fn run(this: ArcBorrow<'_, Self>, _: HrTimerCallbackContext<'_, Self>) -> HrTimerRestart {
        // Nothing else queues it.
        let _ = runtime::dialing_queue().enqueue(Arc::from(this));
        HrTimerRestart::NoRestart
    }
}

impl WorkItem for Dialer {
    type Pointer = Arc<Self>;

    fn run(this: Arc<Self>) {
        this.connect()
            .unwrap_or_else(|error| this.inner.fail(error));
    }
}
