//! The worker threads, and how a loop is handed to them.
//!
//! The caller posts its job to each worker's seat and starts work at once. When the tasks run out
//! it withdraws every post that is still unanswered, so a sleeping worker never delays it.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{LIMIT, MAX_THREADS, share};
use crate::simd::prefetch;

/// How long an idle worker watches for a job before it sleeps. This spans the gaps between a
/// model's kernels, where waking a sleeper would cost tens of microseconds.
const SPIN: Duration = Duration::from_micros(400);

/// The cache lines that a job and what its task captures usually span.
const CAPTURED_LINES: usize = 16;

/// A mailbox's content while its worker runs the job. No job lies at this address.
const WORKING: *mut Job<'static> = ptr::without_provenance_mut(1);

static POOL: AtomicPtr<Pool> = AtomicPtr::new(ptr::null_mut());

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    threads: usize,
    /// Whether each thread has one task, which leaves a worker none to take over.
    one_each: bool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// One thread's place in the pool, on cache lines of its own. Seat zero is the caller's.
#[derive(Default)]
#[repr(align(128))]
struct Seat {
    /// Null when idle, then a posted job, then `WORKING`.
    mailbox: AtomicPtr<Job<'static>>,
    /// The unclaimed tasks of this seat's share: the first in the low half, the end in the high.
    tasks: AtomicU64,
    asleep: AtomicBool,
    /// `None` if the system refused to start the thread; the others then take over its share.
    thread: OnceLock<Option<Thread>>,
}

impl Seat {
    fn claim_first(&self) -> Option<usize> {
        let claim = |tasks: u64| ((tasks as u32 as u64) < tasks >> 32).then(|| tasks + 1);
        self.tasks.fetch_update(Relaxed, Relaxed, claim).ok().map(|tasks| tasks as u32 as usize)
    }

    fn claim_last(&self) -> Option<usize> {
        let claim = |tasks: u64| ((tasks as u32 as u64) < tasks >> 32).then(|| tasks - (1 << 32));
        self.tasks
            .fetch_update(Relaxed, Relaxed, claim)
            .ok()
            .map(|tasks| (tasks >> 32) as usize - 1)
    }

    /// Waits for a post and accepts it.
    fn next_job(&self) -> *mut Job<'static> {
        let mut idle_since = None;
        loop {
            for _ in 0..256 {
                let job = self.mailbox.load(Relaxed);
                if !job.is_null() {
                    // The task's closures lie just above the job on its poster's stack. Asking for
                    // them all at once spares a chain of transfers between cores.
                    (0..CAPTURED_LINES)
                        .for_each(|line| prefetch(job.cast::<f32>().wrapping_add(16 * line)));
                    if self.mailbox.compare_exchange(job, WORKING, Acquire, Relaxed).is_ok() {
                        return job;
                    }
                }
                std::hint::spin_loop();
            }
            if idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN {
                // Pairs with `post`: either we see the job, or the poster sees that we sleep.
                self.asleep.store(true, SeqCst);
                if self.mailbox.load(SeqCst).is_null() {
                    thread::park();
                }
                self.asleep.store(false, Relaxed);
                idle_since = None;
            }
        }
    }

    /// Returns once this seat's worker can no longer reach `job`.
    fn withdraw(&self, job: *mut Job<'static>) {
        for spins in 0u64.. {
            let state = self.mailbox.load(Acquire);
            let take_back =
                || self.mailbox.compare_exchange(job, ptr::null_mut(), Relaxed, Relaxed);
            if state.is_null() || (state == job && take_back().is_ok()) {
                return;
            }
            // A long wait suggests that the worker has lost its core and could use ours.
            if spins < 2048 { std::hint::spin_loop() } else { thread::yield_now() }
        }
    }
}

struct Pool {
    busy: AtomicBool,
    seats: Box<[Seat]>,
}

impl Pool {
    fn get() -> &'static Pool {
        if POOL.load(Acquire).is_null() {
            forget_pool_after_fork();
            let seats = (0..MAX_THREADS).map(|_| Seat::default()).collect();
            let pool = Box::into_raw(Box::new(Pool { busy: AtomicBool::new(false), seats }));
            if POOL.compare_exchange(ptr::null_mut(), pool, Release, Acquire).is_err() {
                // SAFETY: another thread's pool won, so ours was never shared.
                drop(unsafe { Box::from_raw(pool) });
            }
        }
        // SAFETY: a published pool is never freed.
        unsafe { &*POOL.load(Acquire) }
    }

    fn post(&'static self, index: usize, job: *mut Job<'static>) {
        let seat = &self.seats[index];
        seat.mailbox.store(job, SeqCst);
        let worker = seat.thread.get_or_init(|| {
            let builder = thread::Builder::new().name(format!("flowstone-{index}"));
            builder
                .spawn(move || crate::subnormals::flushed(|| self.serve(index)))
                .ok()
                .map(|handle| handle.thread().clone())
        });
        if let Some(worker) = worker
            && seat.asleep.load(SeqCst)
            && seat.asleep.swap(false, Relaxed)
        {
            worker.unpark();
        }
    }

    fn serve(&self, index: usize) {
        LIMIT.set(1);
        let seat = &self.seats[index];
        loop {
            // SAFETY: the poster keeps the job alive until the mailbox is empty again.
            self.work(index, unsafe { &*seat.next_job() });
            seat.mailbox.store(ptr::null_mut(), Release);
        }
    }

    /// Runs the seat's own share from the front, then what is left of the others from the back.
    fn work(&self, index: usize, job: &Job<'_>) {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            while let Some(task) = self.seats[index].claim_first() {
                (job.task)(task);
            }
            if job.one_each && index > 0 {
                return;
            }
            for other in (index + 1..job.threads).chain(0..index) {
                while let Some(task) = self.seats[other].claim_last() {
                    (job.task)(task);
                }
            }
        }));
        if let Err(payload) = outcome {
            *job.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
        }
    }
}

/// A forked child has none of the workers, so it starts a pool of its own.
fn forget_pool_after_fork() {
    #[cfg(unix)]
    {
        extern "C" fn forget() {
            POOL.store(ptr::null_mut(), Relaxed);
        }
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        if !REGISTERED.swap(true, Relaxed) {
            // SAFETY: the handler only stores to an atomic, which is allowed in a forked child.
            unsafe { libc::pthread_atfork(None, None, Some(forget)) };
        }
    }
}

/// Runs the loop on `threads` threads, or returns false, having run nothing, if the pool is busy.
pub(super) fn try_run(threads: usize, tasks: usize, task: &(dyn Fn(usize) + Sync)) -> bool {
    let pool = Pool::get();
    if u32::try_from(tasks).is_err() || pool.busy.swap(true, Acquire) {
        return false;
    }
    let job = Job { task, threads, one_each: tasks == threads, panic: Mutex::new(None) };
    let posted = ptr::from_ref(&job).cast_mut().cast::<Job<'static>>();
    for (index, seat) in pool.seats[..threads].iter().enumerate() {
        let own = share(tasks, threads, index);
        seat.tasks.store((own.end as u64) << 32 | own.start as u64, Relaxed);
    }
    (1..threads).for_each(|index| pool.post(index, posted));
    pool.work(0, &job);
    pool.seats[1..threads].iter().for_each(|seat| seat.withdraw(posted));
    pool.busy.store(false, Release);
    if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
        resume_unwind(payload);
    }
    true
}
