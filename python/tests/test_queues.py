from concurrent.futures import ThreadPoolExecutor

import pytest

from flowstone import Graph, QueueRunner, Session, errors


def test_a_thread_feeds_a_queue_smaller_than_its_batches(graph: Graph, session: Session) -> None:
    graph.op(
        "FIFOQueueV2", component_types=["int64", "string"], shapes=[[], []], capacity=2, name="q"
    )
    queue = session.queue("q")

    def produce() -> None:
        queue.enqueue((0, "a"))
        queue.enqueue_many(([1, 2, 3, 4, 5], list("bcdef")))
        queue.close()

    with ThreadPoolExecutor() as pool:
        producer = pool.submit(produce)
        numbers, letters = queue.dequeue_many(4)
        assert (numbers.tolist(), letters.tolist()) == ([0, 1, 2, 3], [b"a", b"b", b"c", b"d"])
        assert list(queue) == [(4, b"e"), (5, b"f")]
        producer.result()
    with pytest.raises(errors.OutOfRangeError):
        queue.dequeue()
    with pytest.raises(errors.CancelledError):
        queue.enqueue((6, "g"))
    (metrics,) = session.metrics().queues
    assert (metrics.name, metrics.capacity, metrics.depth) == ("q", 2, 0)


def test_a_timeout_loses_nothing(graph: Graph, session: Session) -> None:
    queue = session.queue(graph.op("FIFOQueue", component_types=["int32"], shapes=[[]]))
    queue.enqueue_many([1, 2])
    with pytest.raises(errors.DeadlineExceededError):
        queue.dequeue_many(3, timeout=0.01)
    queue.close()
    with pytest.raises(errors.OutOfRangeError):
        queue.dequeue_many(3)
    assert queue.size() == 2 and queue.dequeue_up_to(3).tolist() == [1, 2]


def test_runners_fill_a_queue_until_their_input_ends(graph: Graph, session: Session) -> None:
    counter = graph.op("VariableV2", dtype="int32", shape=[])
    session.run(graph.op("Assign", counter, graph.constant(0)))
    queue = graph.op("FIFOQueueV2", component_types=["int32"], capacity=3)
    enqueue = graph.op("QueueEnqueueV2", queue, [graph.op("CountUpTo", counter, limit=20)])
    with session.queue_runners([QueueRunner(queue, [enqueue, enqueue])]):
        assert sorted(session.queue(queue)) == list(range(20))


def test_a_runners_failure_is_raised(graph: Graph, session: Session) -> None:
    queue = graph.op("FIFOQueueV2", component_types=["int32"])
    enqueue = graph.op("QueueEnqueueV2", queue, [graph.placeholder("unfed", "int32")])
    with pytest.raises(errors.InvalidArgumentError, match="unfed"):
        with session.queue_runners([QueueRunner(queue, [enqueue])]):
            session.queue(queue).dequeue()
