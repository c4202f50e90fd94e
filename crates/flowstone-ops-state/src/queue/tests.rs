//! Each kind of queue against a simple model, and against TensorFlow's orders.

use std::collections::VecDeque;
use std::task::Waker;

use flowstone_runtime::testing::{Harness, attrs};
use proptest::prelude::*;

use super::spec::Kind;
use super::*;
use crate::monitor::{Ended, Guarded, Lock, Submitted, Ticket};
use crate::testing::{Script, seeded};

/// A queue of int64 scalars.
pub(super) fn queue<L: Lock<Guarded<Queue>>>(kind: Kind, capacity: usize) -> Monitor<Queue, L> {
    let spec =
        Spec { kind, capacity: Some(capacity), dtypes: vec![DType::I64], shapes: vec![[].into()] };
    let state = State::new(&spec);
    Monitor::new(Queue { spec, gauge: Arc::default() }, state)
}

pub(super) fn put(values: &[i64]) -> Request {
    match values {
        [one] => Request::Enqueue(Tuple::from_iter([Tensor::from(*one)])),
        _ => Request::EnqueueMany { batch: Tuple::from_iter([Tensor::vector(values)]), added: 0 },
    }
}

pub(super) fn take(count: usize, up_to: bool) -> Request {
    match count {
        1 => Request::Dequeue(Tuple::new()),
        _ => Request::DequeueMany { count, up_to, taken: vec![] },
    }
}

/// What a finished request took.
pub(super) fn taken(request: Request) -> Vec<i64> {
    let elements = match request {
        Request::Dequeue(element) => vec![element],
        Request::DequeueMany { taken, .. } => taken,
        _ => vec![],
    };
    elements.iter().map(|element| element[0].to_i64().unwrap()).collect()
}

/// How many elements an unfinished enqueue says that it added.
pub(super) fn added(note: &str) -> usize {
    note.split_once("The first ")
        .map_or(0, |(_, rest)| rest.split(' ').next().unwrap().parse().unwrap())
}

#[derive(Clone, Debug)]
enum Action {
    Put(usize),
    Take(usize, bool),
    /// Gives up the waiting request at this position.
    Cancel(usize),
    Close,
}

fn actions() -> impl Strategy<Value = Vec<Action>> {
    let action = prop_oneof![
        10 => (1..7usize).prop_map(Action::Put),
        10 => (1..7usize, any::<bool>()).prop_map(|(count, up_to)| Action::Take(count, up_to)),
        6 => (0..4usize).prop_map(Action::Cancel),
        1 => Just(Action::Close),
    ];
    prop::collection::vec(action, 0..30)
}

/// What a request ended with: the values that it added or took, and the code of its error.
type Outcome = (Vec<i64>, Option<Code>);

/// Plays actions, then cancels what still waits, and then drains the queue. The values are distinct.
fn play(kind: Kind, capacity: usize, actions: &[Action]) -> (Vec<Outcome>, Vec<i64>) {
    let queue: Monitor<Queue> = queue(kind, capacity);
    let (mut outcomes, mut waiting) = (Vec::<Outcome>::new(), Vec::<(usize, Ticket)>::new());
    let end = |outcome: &mut Outcome, ended: Ended<Request>| match ended {
        Ended::Finished(Ok(request)) => outcome.0.extend(taken(request)),
        Ended::Finished(Err(error)) => {
            outcome.0.truncate(added(error.message()));
            outcome.1 = Some(error.code());
        }
        Ended::Withdrawn(note) => {
            outcome.0.truncate(added(&note.unwrap_or_default()));
            outcome.1 = Some(Code::DeadlineExceeded);
        }
    };
    for (number, action) in actions.iter().enumerate() {
        outcomes.push((values(number, action), None));
        let request = match *action {
            Action::Put(_) => Some(put(&outcomes[number].0)),
            Action::Take(count, up_to) => Some(take(count, up_to)),
            Action::Close => Some(Request::Close),
            Action::Cancel(position) if position < waiting.len() => {
                let (number, ticket) = waiting.remove(position);
                end(&mut outcomes[number], queue.withdraw(&ticket));
                None
            }
            Action::Cancel(_) => None,
        };
        match request.map(|request| queue.submit(request, || Waker::noop().clone())) {
            Some(Ok(Submitted::Waiting(ticket))) => waiting.push((number, ticket)),
            Some(Ok(Submitted::Done(request))) => {
                end(&mut outcomes[number], Ended::Finished(Ok(request)))
            }
            Some(Err(error)) => end(&mut outcomes[number], Ended::Finished(Err(error))),
            None => {}
        }
        waiting.retain(|(number, ticket)| {
            queue
                .collect(ticket)
                .map(|result| end(&mut outcomes[*number], Ended::Finished(result)))
                .is_none()
        });
    }
    for (number, ticket) in waiting.into_iter().rev() {
        end(&mut outcomes[number], queue.withdraw(&ticket));
    }
    let rest = queue.update(|state| std::iter::from_fn(|| state.store.pop()).collect());
    (outcomes, taken(Request::DequeueMany { count: 0, up_to: false, taken: rest }))
}

/// What an action puts: distinct values in no order.
fn values(number: usize, action: &Action) -> Vec<i64> {
    let count = if let Action::Put(count) = action { *count } else { 0 };
    (0..count).map(|index| ((number * 8 + index) * 37 % 241) as i64).collect()
}

/// A queue in which nothing leaves until its whole batch is there, and which stretches to hold the
/// batch that its first consumer waits for.
fn model(sorted: bool, capacity: usize, actions: &[Action]) -> (Vec<Outcome>, Vec<i64>) {
    let mut outcomes: Vec<Outcome> = vec![(vec![], None); actions.len()];
    let (mut held, mut waiting, mut closed) = (VecDeque::new(), Vec::<usize>::new(), false);
    for (number, action) in actions.iter().enumerate() {
        match *action {
            Action::Cancel(position) if position < waiting.len() => {
                outcomes[waiting.remove(position)].1 = Some(Code::DeadlineExceeded)
            }
            Action::Cancel(_) => {}
            _ => waiting.push(number),
        }
        // Each side goes on until it has to wait.
        let mut consumers_turn = false;
        loop {
            let is_consumer = |number: &usize| matches!(actions[*number], Action::Take(..));
            let (consumer, producer) = (
                waiting.iter().copied().find(is_consumer),
                waiting.iter().copied().find(|n| !is_consumer(n)),
            );
            let (count, up_to) = match consumer.map(|number| &actions[number]) {
                Some(&Action::Take(count, up_to)) => (count, up_to),
                _ => (0, false),
            };
            consumers_turn &= consumer.is_some() && held.len() >= count;
            let has_room = held.len() < capacity.max(count) && !consumers_turn;
            let (ended, code) = match (producer.map(|number| (number, &actions[number])), consumer)
            {
                (Some((number, _)), _) if closed => (number, Some(Code::Cancelled)),
                (Some((number, Action::Close)), _) => {
                    closed = true;
                    (number, None)
                }
                (Some((number, action)), _) if has_room => {
                    let (all, added) = (values(number, action), &mut outcomes[number].0);
                    held.push_back(all[added.len()]);
                    added.push(all[added.len()]);
                    if sorted {
                        held.make_contiguous().sort_unstable();
                    }
                    if added.len() < all.len() {
                        continue;
                    }
                    (number, None)
                }
                (_, Some(number))
                    if held.len() >= count || (closed && up_to && !held.is_empty()) =>
                {
                    outcomes[number].0.extend(held.drain(..count.min(held.len())));
                    consumers_turn = true;
                    (number, None)
                }
                (_, Some(number)) if closed => (number, Some(Code::OutOfRange)),
                _ => break,
            };
            outcomes[ended].1 = code;
            waiting.retain(|&number| number != ended);
        }
    }
    waiting.into_iter().for_each(|number| outcomes[number].1 = Some(Code::DeadlineExceeded));
    (outcomes, held.into())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn ordered_queues_behave_like_the_model(actions in actions(), capacity in 1..5usize) {
        for kind in [Kind::Fifo, Kind::Padding, Kind::Priority] {
            let expected = model(kind == Kind::Priority, capacity, &actions);
            assert_eq!(play(kind, capacity, &actions), expected, "{kind:?}");
        }
    }

    #[test]
    fn a_shuffling_queue_moves_as_many_elements_as_the_model_and_each_once(
        actions in actions(), capacity in 1..5usize, min_after_dequeue in 0..2usize,
    ) {
        let kind = Kind::Shuffle { min_after_dequeue, seeds: (1, 2) };
        let (outcomes, mut out) = play(kind, capacity + min_after_dequeue, &actions);
        let counts = |outcomes: &[Outcome]| outcomes.iter().map(|(v, code)| (v.len(), *code)).collect::<Vec<_>>();
        if min_after_dequeue == 0 {
            assert_eq!(counts(&outcomes), counts(&model(false, capacity, &actions).0));
        }
        let mut put = vec![];
        for (action, (values, _)) in actions.iter().zip(outcomes) {
            if matches!(action, Action::Put(_)) { &mut put } else { &mut out }.extend(values);
        }
        put.sort_unstable();
        out.sort_unstable();
        assert_eq!(put, out);
    }
}

#[test]
fn seeded_shuffles_and_ties_come_in_tensorflows_order() {
    let declared =
        attrs! { component_types: [DType::I32], shapes: [Shape::SCALAR], seed: 1, seed2: 2 };
    let cases: [(&str, &[DType], [i32; 8]); 2] = [
        ("RandomShuffleQueueV2", &[DType::I32], [7, 3, 0, 4, 6, 1, 2, 5]),
        ("PriorityQueueV2", &[DType::I64, DType::I32], [1, 6, 4, 2, 5, 7, 0, 3]),
    ];
    for (op, dtypes, expected) in cases {
        let mut script = Script::default();
        let mut attrs = declared.clone();
        if dtypes.len() == 2 {
            _ = (attrs.remove("seed"), attrs.remove("seed2"));
        }
        let columns =
            [script.value([1i64, 0, 1, 1, 0, 1, 0, 1]), script.value([0, 1, 2, 3, 4, 5, 6, 7])];
        let (queue, count) = (script.op(op, attrs, &[]), script.value(8));
        script.apply("QueueEnqueueManyV2", &[&[queue], &columns[2 - dtypes.len()..]].concat());
        let batch = script.op(
            "QueueDequeueManyV2",
            attrs! { component_types: dtypes.to_vec() },
            &[queue, count],
        );
        assert_eq!(
            script.run(&[batch.node.output(dtypes.len() - 1)]),
            Ok(vec![expected.into()]),
            "{op}"
        );
    }
}

#[test]
fn a_fake_queue_is_the_same_queue_and_a_padded_batch_fits_its_largest() {
    let (mut script, types) = (Script::default(), attrs! { component_types: [DType::I32] });
    let queue = script.op(
        "PaddingFIFOQueueV2",
        types.clone().with("shapes", [PartialShape::new([None])]),
        &[],
    );
    let (short, long, two) = (script.value([1]), script.value([2, 3]), script.value(2));
    let reference = script.apply("FakeQueue", &[queue]);
    script.apply("QueueEnqueue", &[reference, short]);
    script.apply("QueueEnqueueV2", &[queue, long]);
    let batch = script.op("QueueDequeueMany", types.clone(), &[reference, two]);
    assert_eq!(script.run(&[batch]), Ok(vec![[[1, 0], [2, 3]].into()]));
    script.op("QueueDequeue", types, &[reference]);
    script.assert_fails(
        Code::FailedPrecondition,
        "to dequeue from PaddingFIFOQueue 'PaddingFIFOQueueV2'",
    );
}

#[test]
fn a_dequeue_of_the_wrong_type_takes_nothing() {
    let harness = Harness::new(register);
    let queue = harness.eval("FIFOQueueV2", attrs! { component_types: [DType::I32] }, []).unwrap();
    harness.run("QueueEnqueueV2", attrs! {}, [queue.clone(), 7.into()]).unwrap();
    let dequeue = |dtype: DType| {
        harness.eval("QueueDequeueV2", attrs! { component_types: [dtype] }, [queue.clone()])
    };
    assert_eq!(dequeue(DType::F32).unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(dequeue(DType::I32), Ok(7.into()));
}
