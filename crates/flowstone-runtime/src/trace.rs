//! A timeline of ops, waits and queue depths, in the format of Chrome and Perfetto.

use std::io::{self, Write};
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde_json::json;

use crate::kernel::NodeInfo;

/// A record of the runs that were [given it](crate::RunOptions::trace).
pub struct Trace {
    start: Instant,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    events: Vec<(Instant, ThreadId, Event)>,
    dropped: u64,
    totals: FxHashMap<Arc<str>, OpTime>,
}

enum Event {
    Op(NodeInfo, Duration),
    Wait(NodeInfo, Duration),
    Depth(String, usize),
}

/// The time that one node's kernel took, without its waits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpTime {
    /// The node's name.
    pub node: String,
    /// Its op, which may be a fusion of several.
    pub op: String,
    /// How often it ran.
    pub calls: u64,
    /// The sum over those calls.
    pub total: Duration,
}

impl Trace {
    /// The timeline keeps this many events, and says how many more there were.
    pub const MAX_EVENTS: usize = 1_000_000;

    /// An empty trace whose clock starts now.
    pub fn new() -> Arc<Trace> {
        Arc::new(Trace { start: Instant::now(), log: Mutex::default() })
    }

    pub(crate) fn op(&self, node: &NodeInfo, start: Instant) {
        let took = start.elapsed();
        let mut log = self.log.lock();
        let time = log.totals.entry(node.name.clone()).or_insert_with(|| OpTime {
            node: node.name.to_string(),
            op: node.operation.op().into(),
            calls: 0,
            total: Duration::ZERO,
        });
        time.calls += 1;
        time.total += took;
        log.push(start, Event::Op(node.clone(), took));
    }

    pub(crate) fn wait(&self, node: &NodeInfo, start: Instant) {
        self.log.lock().push(start, Event::Wait(node.clone(), start.elapsed()));
    }

    pub(crate) fn depth(&self, queue: &str, depth: usize) {
        self.log.lock().push(Instant::now(), Event::Depth(queue.into(), depth));
    }

    /// Each node's time, the longest first.
    pub fn op_times(&self) -> Vec<OpTime> {
        let mut times: Vec<_> = self.log.lock().totals.values().cloned().collect();
        times.sort_by_key(|time| std::cmp::Reverse(time.total));
        times
    }

    /// Writes the timeline as JSON.
    pub fn write_json(&self, mut out: impl Write) -> io::Result<()> {
        let log = self.log.lock();
        let mut threads = FxHashMap::default();
        let micros = |duration: Duration| duration.as_secs_f64() * 1e6;
        let mut separator = "";
        write!(out, "{{\"droppedEvents\":{},\"traceEvents\":[", log.dropped)?;
        for (id, (start, thread, event)) in log.events.iter().enumerate() {
            let next = threads.len();
            let tid = *threads.entry(thread).or_insert(next);
            let ts = micros(start.duration_since(self.start));
            let records = match event {
                Event::Op(node, took) => vec![json!({
                    "ph": "X", "cat": "op", "name": &*node.name, "ts": ts, "dur": micros(*took),
                    "args": {"op": node.operation.op()},
                })],
                // Waits overlap each other and ops, so they are asynchronous spans.
                Event::Wait(node, took) => [("b", ts), ("e", ts + micros(*took))]
                    .map(|(ph, ts)| json!({"ph": ph, "cat": "wait", "name": &*node.name, "ts": ts, "id": id}))
                    .into(),
                Event::Depth(queue, depth) => vec![json!({
                    "ph": "C", "cat": "queue", "name": queue, "ts": ts, "args": {"depth": depth},
                })],
            };
            for mut record in records {
                (record["pid"], record["tid"]) = (0.into(), tid.into());
                write!(out, "{}\n{record}", std::mem::replace(&mut separator, ","))?;
            }
        }
        writeln!(out, "]}}")?;
        out.flush()
    }
}

impl Log {
    fn push(&mut self, start: Instant, event: Event) {
        if self.events.len() < Trace::MAX_EVENTS {
            self.events.push((start, thread::current().id(), event));
        } else {
            self.dropped += 1;
        }
    }
}
