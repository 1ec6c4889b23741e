// SPDX-License-Identifier: GPL-2.0

//! Buffers that stay mapped from one I/O to the next, within a limit that connections share.
//!
//! A buffer belongs to one connection's cache for life, so the usual I/O takes no shared lock. Memory
//! moves to another connection only by being freed, and allocated anew as zeroes.
//!
//! The order of the locks is a pool's `books`, then a cache's `stock`. Freeing a buffer takes the
//! first, so none is dropped under either.

mod shelves;

use super::{
    blocking::connection::Connection,
    buffer::{Buffer, Home, Idle},
    callback::queue::Queue,
    engine::Peer,
    inner::Inner,
    runtime,
    wait::Deadline,
};
use crate::{
    bindings,
    compat::{new_spinlock_irq, SpinLockIrq},
    prelude::*,
    sys::{alloc::NoIo, module::ModulePin},
    verbs::kept::Keeper,
};
use core::{fmt, iter, mem};
use kernel::{
    page::PAGE_SIZE,
    sync::{
        atomic::{Atomic, Relaxed},
        new_condvar, Arc, CondVar,
    },
    time::{Delta, Jiffies},
    workqueue::{impl_has_delayed_work, new_delayed_work, DelayedWork, Work, WorkItem},
};
use shelves::{Shelves, MAX_CAPACITY};

struct Waiter {
    cache: Arc<Cache>,
    bytes: usize,
    connection: Arc<Inner>,
}

#[derive(Default)]
struct Books {
    /// The bytes of all buffers, with those that are set aside for caches that waited.
    used: usize,
    caches: KVec<Arc<Cache>>,
    /// Oldest first. It has room for every cache.
    line: KVec<Waiter>,
}

impl Books {
    fn is_waiting(&self, cache: &Arc<Cache>) -> bool {
        let mut line = self.line.iter();
        line.any(|waiter| Arc::ptr_eq(&waiter.cache, cache))
    }

    /// Takes back what was set aside for `cache`, and returns whether there was any.
    fn revoke(&mut self, cache: &Cache) -> bool {
        let bytes = mem::take(&mut cache.stock.lock().set_aside);
        self.used -= bytes;
        bytes > 0
    }
}

#[pin_data]
struct Pool {
    limit: usize,
    period: Jiffies,
    #[pin]
    books: SpinLockIrq<Books>,
    /// Not zero while a cache waits, or looks for idle buffers before it does.
    is_short: Atomic<i32>,
    /// For threads whose cache has left the line.
    #[pin]
    line_moved: CondVar,
}

impl Pool {
    /// Sets memory aside for those that wait, in their order. Call after any change to the books.
    fn serve(&self, books: &mut Books) {
        while let Some(Waiter { cache, bytes, .. }) = books.line.first() {
            if *bytes > self.limit - books.used {
                break;
            }
            books.used += bytes;
            let mut stock = cache.stock.lock();
            stock.set_aside += bytes;
            cache.start_timer(&mut stock);
            drop(stock);
            self.wake_first(books);
        }
        let is_short = !books.line.is_empty();
        self.is_short.store(is_short.into(), Relaxed);
    }

    fn wake_first(&self, books: &mut Books) {
        if let Ok(first) = books.line.remove(0) {
            first.connection.offer_room();
            self.line_moved.notify_all();
        }
    }
}

/// A limit on the memory of buffers that stay mapped, for any connections and devices. Clones share it.
///
/// Each connection draws on it through a [`BufferCache`] of its own.
#[derive(Clone)]
pub struct BufferPool(Arc<Pool>);

impl BufferPool {
    /// The most bytes in one buffer: 8 MiB.
    pub const MAX_LEN: usize = MAX_CAPACITY;

    /// A pool that is empty at first, and never holds more than `limit` bytes. It frees a buffer that
    /// was not needed for between `idle` and twice that. Sleeps.
    pub fn new(limit: usize, idle: Delta) -> Result<Self> {
        let pool = pin_init!(Pool {
            limit,
            period: Deadline::after(idle).jiffies_left().max(1),
            books <- new_spinlock_irq!(Books::default()),
            is_short: Atomic::new(0),
            line_moved <- new_condvar!(),
        });
        Arc::pin_init(pool, GFP_KERNEL).map(Self)
    }

    /// The bytes that count against the limit now, in use or idle. Does not sleep.
    pub fn size(&self) -> usize {
        self.0.books.lock().used
    }

    fn cache(&self, connection: &Arc<Inner>) -> Result<BufferCache> {
        let engine = connection.engine();
        // Until then the QP may be replaced.
        let qp = engine
            .qp
            .as_ref()
            .filter(|_| engine.peer != Peer::NotConnected);
        let keeper = qp.map(|qp| qp.domain.kept.0.clone());
        drop(engine);
        let cache = try_pin_init!(Cache {
            pool: self.0.clone(),
            keeper: keeper.ok_or(ENOTCONN)?,
            stock <- new_spinlock_irq!(Stock::default()),
            timer <- new_delayed_work!(),
        });
        let cache = Arc::pin_init(cache, GFP_KERNEL)?;
        let books = &mut *self.0.books.lock();
        let missing = books.caches.len() + 1 - books.line.len();
        books.line.reserve(missing, GFP_ATOMIC)?;
        books.caches.reserve(1, GFP_ATOMIC)?;
        books.caches.push_within_capacity(cache.clone())?;
        Ok(BufferCache {
            cache,
            connection: connection.clone(),
            _module: ModulePin::new(),
        })
    }
}

impl fmt::Debug for BufferPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferPool")
            .field("size", &self.size())
            .field("limit", &self.0.limit)
            .finish_non_exhaustive()
    }
}

impl<Op> Queue<Op> {
    /// A cache of `pool` for this connection. Fails with `ENOTCONN` before it is established, and once
    /// it has ended.
    pub fn buffers(&self, pool: &BufferPool) -> Result<BufferCache> {
        pool.cache(self.inner())
    }
}

impl Connection {
    /// A cache of `pool` for this connection. Fails with `ENOTCONN` once that has ended.
    pub fn buffers(&self, pool: &BufferPool) -> Result<BufferCache> {
        pool.cache(self.inner())
    }
}

#[derive(Default)]
struct Stock {
    shelves: Shelves,
    /// The bytes that it may allocate, since it waited for them.
    set_aside: usize,
    is_timed: bool,
    /// Its [`BufferCache`] is gone.
    is_closed: bool,
}

/// What a [`BufferCache`] shares with its buffers.
#[pin_data]
struct Cache {
    pool: Arc<Pool>,
    keeper: Arc<Keeper>,
    #[pin]
    stock: SpinLockIrq<Stock>,
    #[pin]
    timer: DelayedWork<Self>,
}

impl_has_delayed_work! { impl HasDelayedWork<Self> for Cache { self.timer } }

impl Cache {
    #[inline]
    fn start_timer(self: &Arc<Self>, stock: &mut Stock) {
        if !stock.is_timed && !stock.is_closed {
            stock.is_timed = true;
            // It is not queued, or `is_timed` would have been set.
            let _ = runtime::workqueue().enqueue_delayed(self.clone(), self.pool.period);
        }
    }

    #[inline]
    fn shelve(self: &Arc<Self>, stock: &mut Stock, buffer: Idle) -> Result<(), Idle> {
        if stock.is_closed {
            return Err(buffer);
        }
        self.start_timer(stock);
        stock.shelves.put(buffer)
    }

    /// Frees what `take` gives, one by one and under no lock.
    fn free(&self, take: impl Fn(&mut Shelves) -> Option<Idle>) {
        iter::from_fn(|| take(&mut self.stock.lock().shelves)).for_each(drop);
    }

    /// While caches wait, a buffer is kept only if it is what the first of them asks for.
    #[cold]
    fn pass_to_first(self: &Arc<Self>, buffer: Idle) -> Result<(), Idle> {
        let (pool, books) = (&self.pool, &mut *self.pool.books.lock());
        match books.line.first() {
            Some(first) if Arc::ptr_eq(&first.cache, self) && first.bytes == buffer.capacity() => {
                self.shelve(&mut self.stock.lock(), buffer)?;
                pool.wake_first(books);
                pool.serve(books);
                Ok(())
            }
            _ => Err(buffer),
        }
    }
}

impl Home for Cache {
    fn take_back(self: Arc<Self>, buffer: Idle) {
        let mut stock = self.stock.lock();
        // A cache sets the flag before it looks here. So it finds the buffer, or this sees the flag.
        let kept = if self.pool.is_short.load(Relaxed) == 0 {
            let kept = self.shelve(&mut stock, buffer);
            drop(stock);
            kept
        } else {
            drop(stock);
            self.pass_to_first(buffer)
        };
        drop(kept);
    }

    fn release(&self, bytes: usize) {
        let books = &mut *self.pool.books.lock();
        books.used -= bytes;
        self.pool.serve(books);
    }
}

impl WorkItem for Cache {
    type Pointer = Arc<Self>;

    /// Ends a period.
    fn run(this: Arc<Self>) {
        this.free(Shelves::take_surplus);
        let books = &mut *this.pool.books.lock();
        books.revoke(&this);
        let mut stock = this.stock.lock();
        stock.is_timed = false;
        if stock.shelves.begin_period() {
            this.start_timer(&mut stock);
        }
        drop(stock);
        this.pool.serve(books);
    }
}

/// One connection's buffers from a [`BufferPool`].
///
/// They are ordinary [`Buffer`]s, but the connection's READs, WRITEs and receives need not map them.
/// Dropping one puts it back. One that was split, joined, outgrown or used on another connection is
/// freed instead.
///
/// Dropping the cache frees its idle buffers, and does not sleep. The others stay valid.
pub struct BufferCache {
    cache: Arc<Cache>,
    connection: Arc<Inner>,
    /// For the timer.
    _module: ModulePin,
}

impl BufferCache {
    /// Gives a buffer of `len` bytes. They are zeroes, or what a buffer of this cache held before. It
    /// counts as the next power of two, and at least a page. Sleeps, but does not wait for the pool.
    ///
    /// | Error | Cause |
    /// |---|---|
    /// | `EAGAIN` | The pool is in use. [`Protocol::ready`](super::Protocol::ready) says when to try again |
    /// | `E2BIG` | It would pass [`BufferPool::MAX_LEN`], or the limit even of an empty pool |
    /// | `ENOTCONN` | It needs a new buffer, and the connection has ended |
    pub fn get(&self, len: usize) -> Result<Buffer> {
        self.take(len, true)
    }

    /// Like [`Self::get`], for a caller that will do without. It takes no turn, so nothing is set aside
    /// for it that others might wait for.
    pub fn try_get(&self, len: usize) -> Option<Buffer> {
        self.take(len, false).ok()
    }

    #[inline]
    fn take(&self, len: usize, will_wait: bool) -> Result<Buffer> {
        let capacity = len.clamp(PAGE_SIZE, MAX_CAPACITY).next_power_of_two();
        if len > capacity || capacity > self.cache.pool.limit {
            return Err(E2BIG);
        }
        let idle = self.cache.stock.lock().shelves.take(capacity);
        let idle = idle.map_or_else(|| self.allocate(capacity, will_wait), Ok)?;
        Ok(idle.into_buffer(len))
    }

    /// Like [`Self::get`], and waits for its turn. Fails with `EAGAIN` if that has not come by the
    /// time-out, and with `EINTR` on a signal.
    pub fn wait(&self, len: usize, timeout: Delta) -> Result<Buffer> {
        let (deadline, pool) = (Deadline::after(timeout), &self.cache.pool);
        loop {
            match self.get(len) {
                Err(EAGAIN) => (),
                other => return other,
            }
            let mut books = pool.books.lock();
            while books.is_waiting(&self.cache) {
                if let Err(error) = deadline.wait(&pool.line_moved, &mut books) {
                    self.leave_line(&mut books);
                    return Err(if error == ETIMEDOUT { EAGAIN } else { error });
                }
            }
        }
    }

    #[cold]
    fn allocate(&self, capacity: usize, will_wait: bool) -> Result<Idle> {
        self.reserve(capacity, will_wait)?;
        let (_no_io, cache) = (NoIo::enter(), &self.cache);
        Idle::new(capacity, &cache.keeper, cache.clone()).inspect_err(|_| cache.release(capacity))
    }

    /// Counts `bytes` against the limit, and frees idle buffers for that. Failing that, joins the
    /// line if the caller will wait.
    fn reserve(&self, bytes: usize, will_wait: bool) -> Result {
        let (cache, pool, mut has_waited) = (&self.cache, &self.cache.pool, false);
        loop {
            let mut books = pool.books.lock();
            has_waited |= will_wait && books.revoke(cache);
            let is_first = has_waited || books.line.is_empty();
            if is_first && bytes <= pool.limit - books.used {
                books.used += bytes;
                pool.serve(&mut books);
                return Ok(());
            }
            // Whoever began the line has emptied the others' shelves.
            pool.is_short.store(1, Relaxed);
            let others = books.caches.iter().filter(|_| is_first);
            let mut caches = Iterator::chain(others, iter::once(cache));
            if let Some(idle) = caches.find_map(|it| it.stock.lock().shelves.take_largest()) {
                drop(books);
                drop(idle);
                continue;
            }
            if will_wait && !books.is_waiting(cache) {
                // There is room for every cache.
                let _ = books.line.push_within_capacity(Waiter {
                    cache: cache.clone(),
                    bytes,
                    connection: self.connection.clone(),
                });
            }
            pool.serve(&mut books);
            return Err(EAGAIN);
        }
    }

    fn leave_line(&self, books: &mut Books) {
        let (cache, pool) = (&self.cache, &self.cache.pool);
        books.line.retain(|it| !Arc::ptr_eq(&it.cache, cache));
        books.revoke(cache);
        pool.serve(books);
        pool.line_moved.notify_all();
    }
}

impl Drop for BufferCache {
    fn drop(&mut self) {
        let cache = &self.cache;
        let mut books = cache.pool.books.lock();
        books.caches.retain(|other| !Arc::ptr_eq(other, cache));
        self.leave_line(&mut books);
        cache.stock.lock().is_closed = true;
        drop(books);
        cache.free(Shelves::take_largest);

        // SAFETY: The timer is valid.
        let work = unsafe { Work::raw_get(DelayedWork::raw_as_work(&cache.timer)) };
        // SAFETY: A `delayed_work` starts with its `work_struct`. A run that has begun does not start
        // the timer again, and the library's exit waits for it.
        if unsafe { bindings::cancel_delayed_work(work.cast()) } {
            // SAFETY: `enqueue_delayed` gave the timer a reference, which it will now never use.
            drop(unsafe { Arc::from_raw(Arc::as_ptr(cache)) });
        }
    }
}

impl fmt::Debug for BufferCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferCache").finish_non_exhaustive()
    }
}
