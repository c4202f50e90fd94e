//! The waiting protocol under every interleaving of a few threads, by loom. A lost wake-up shows as
//! a deadlock.

use std::sync::Arc;
use std::task::Wake;

use flowstone_runtime::prelude::*;
use loom::sync::{Condvar, Mutex};
use loom::thread;

use super::protocol::{Queue, Request};
use super::spec::Kind;
use super::tests::{added, put, queue, take, taken};
use crate::monitor::{Ended, Guarded, Lock, Monitor, Submitted};

type Checked = Arc<Monitor<Queue, Mutex<Guarded<Queue>>>>;

impl<T> Lock<T> for Mutex<T> {
    fn new(value: T) -> Self {
        Mutex::new(value)
    }

    fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        work(&mut self.lock().unwrap())
    }
}

#[derive(Default)]
struct Mailbox(Mutex<bool>, Condvar);

impl Wake for Mailbox {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }
}

/// A run without a deadline. One wake-up must mean that its request has finished.
fn patiently(queue: &Checked, request: Request) -> Result<Vec<i64>> {
    let mailbox = Arc::new(Mailbox::default());
    match queue.submit(request, || mailbox.clone().into())? {
        Submitted::Done(request) => Ok(taken(request)),
        Submitted::Waiting(ticket) => {
            let mut woken = mailbox.0.lock().unwrap();
            while !*woken {
                woken = mailbox.1.wait(woken).unwrap();
            }
            drop(woken);
            queue.collect(&ticket).expect("a finished request").map(taken)
        }
    }
}

/// A run whose deadline passes at some point while it waits.
fn impatiently(queue: &Checked, request: Request) -> Ended<Request> {
    match queue.submit(request, || std::task::Waker::noop().clone()) {
        Ok(Submitted::Waiting(ticket)) => queue.withdraw(&ticket),
        Ok(Submitted::Done(request)) => Ended::Finished(Ok(request)),
        Err(error) => Ended::Finished(Err(error)),
    }
}

fn drain(queue: &Checked) -> Vec<i64> {
    std::iter::from_fn(|| patiently(queue, take(2, true)).ok()).flatten().collect()
}

fn spawn<T: 'static>(queue: &Checked, work: fn(&Checked) -> T) -> thread::JoinHandle<T> {
    let queue = queue.clone();
    thread::spawn(move || work(&queue))
}

fn check(scenario: fn(Checked)) {
    for kind in [Kind::Fifo, Kind::Priority] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || scenario(Arc::new(queue(kind, 1))));
    }
}

#[test]
fn a_dequeue_that_gives_up_takes_all_or_nothing() {
    check(|queue| {
        let producer = spawn(&queue, |queue| {
            [put(&[1]), put(&[2, 3]), Request::Close]
                .map(|request| patiently(queue, request).unwrap())
        });
        let hasty = spawn(&queue, |queue| match impatiently(queue, take(2, false)) {
            Ended::Finished(Ok(request)) => taken(request),
            _ => vec![],
        });
        let mut seen = drain(&queue);
        assert!(seen.is_sorted(), "a partial batch returns in order: {seen:?}");
        producer.join().unwrap();
        seen.extend(hasty.join().unwrap());
        seen.sort_unstable();
        assert_eq!(seen, [1, 2, 3]);
    });
}

#[test]
fn an_enqueue_that_gives_up_or_is_cancelled_says_what_it_added() {
    check(|queue| {
        let hasty = spawn(&queue, |queue| match impatiently(queue, put(&[1, 2, 3])) {
            Ended::Finished(Ok(_)) => 3,
            Ended::Finished(Err(error)) => added(error.message()),
            Ended::Withdrawn(note) => added(&note.unwrap()),
        });
        let closer = spawn(&queue, |queue| queue.update(|state| state.closed = true));
        let seen = drain(&queue);
        closer.join().unwrap();
        assert_eq!(seen, [1, 2, 3][..hasty.join().unwrap()]);
    });
}
