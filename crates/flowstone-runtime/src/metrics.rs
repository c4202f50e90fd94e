//! Counters of what a session's runs did.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::GpuMetrics;

/// Totals since the session began.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// Bytes of inputs whose buffers became outputs.
    pub bytes_forwarded: u64,
    /// Bytes of inputs that had to be copied because their buffers were shared.
    pub bytes_copied: u64,
    /// How often a staging marker ran: an `IdentityN` whose name contains `_variable_copy`.
    pub launches: u64,
    /// The sum of the times from a step's start to its staging markers, which TensorFlow calls
    /// `/tensorflow/tpu/variable_distribution_time`.
    pub launch_latency: Duration,
    /// The queues that exist.
    pub queues: Vec<QueueMetrics>,
    /// Kernels, transfers and memory on the GPU, if the session has one.
    pub gpu: Option<GpuMetrics>,
}

/// The state and history of one queue.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct QueueMetrics {
    /// Its name.
    pub name: String,
    /// The most elements that it holds, if there is a limit.
    pub capacity: Option<usize>,
    /// The elements in it now.
    pub depth: usize,
    /// The most that it has held.
    pub max_depth: usize,
    /// How many enqueues and dequeues had to wait.
    pub waits: u64,
    /// How long they waited in all.
    pub waited: Duration,
}

/// Where a queue reports to [`Metrics`], for as long as it keeps this.
#[derive(Debug, Default)]
pub struct QueueGauge {
    name: String,
    capacity: Option<usize>,
    depth: AtomicUsize,
    max_depth: AtomicUsize,
    waits: AtomicU64,
    waited_ns: AtomicU64,
}

impl QueueGauge {
    /// The queue's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The last depth that was set.
    pub fn depth(&self) -> usize {
        self.depth.load(Relaxed)
    }

    /// Records the number of elements. Call it under the queue's lock.
    #[inline]
    pub fn set_depth(&self, depth: usize) {
        self.depth.store(depth, Relaxed);
        if depth > self.max_depth.load(Relaxed) {
            self.max_depth.store(depth, Relaxed);
        }
    }

    /// Records a wait that has ended.
    pub fn add_wait(&self, waited: Duration) {
        self.waits.fetch_add(1, Relaxed);
        self.waited_ns.fetch_add(waited.as_nanos() as u64, Relaxed);
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) bytes_forwarded: AtomicU64,
    pub(crate) bytes_copied: AtomicU64,
    pub(crate) launches: AtomicU64,
    pub(crate) launch_ns: AtomicU64,
    queues: Mutex<Vec<Weak<QueueGauge>>>,
}

impl Counters {
    pub(crate) fn gauge(&self, name: &str, capacity: Option<usize>) -> Arc<QueueGauge> {
        let gauge = Arc::new(QueueGauge { name: name.into(), capacity, ..Default::default() });
        let mut queues = self.queues.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(&gauge));
        gauge
    }

    pub(crate) fn snapshot(&self, gpu: Option<GpuMetrics>) -> Metrics {
        let queue = |gauge: Arc<QueueGauge>| QueueMetrics {
            name: gauge.name.clone(),
            capacity: gauge.capacity,
            depth: gauge.depth(),
            max_depth: gauge.max_depth.load(Relaxed),
            waits: gauge.waits.load(Relaxed),
            waited: Duration::from_nanos(gauge.waited_ns.load(Relaxed)),
        };
        Metrics {
            bytes_forwarded: self.bytes_forwarded.load(Relaxed),
            bytes_copied: self.bytes_copied.load(Relaxed),
            launches: self.launches.load(Relaxed),
            launch_latency: Duration::from_nanos(self.launch_ns.load(Relaxed)),
            queues: self.queues.lock().iter().filter_map(Weak::upgrade).map(queue).collect(),
            gpu,
        }
    }
}
