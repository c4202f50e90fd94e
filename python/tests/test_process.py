"""Signals, threads and forks."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import node

from flowstone import Graph, Session, errors


def announce(graph: Graph) -> str:
    """A node that enqueues on `started`, by which another thread knows that a run is under way."""
    started = graph.op("FIFOQueueV2", component_types=["bool"], name="started")
    return str(graph.op("QueueEnqueueV2", started, [graph.constant(True)]))


def blocked_dequeue(graph: Graph) -> str:
    empty = graph.op("FIFOQueueV2", component_types=["int32"], name="empty")
    return str(graph.op("QueueDequeueV2", empty, component_types=["int32"], after=announce(graph)))


def interrupt(session: Session, fetches: object) -> None:
    started = session.queue("started")

    def press_ctrl_c() -> None:
        started.dequeue()
        os.kill(os.getpid(), signal.SIGINT)

    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor() as pool, pytest.raises(KeyboardInterrupt) as raised:
        pool.submit(press_ctrl_c)
        session.run(fetches)
    assert isinstance(raised.value.__cause__, errors.CancelledError)


def test_ctrl_c_ends_a_wait_and_the_session_still_works(graph: Graph, session: Session) -> None:
    dequeue = blocked_dequeue(graph)
    interrupt(session, dequeue)
    session.queue("empty").enqueue(5)
    assert session.run(dequeue) == 5


def test_ctrl_c_ends_an_endless_loop(tmp_path: Path) -> None:
    flag = "type: DT_BOOL"
    nodes = [
        node("go", "PlaceholderWithDefault", "true", "^announce", dtype=flag, shape="shape {}"),
        node("enter", "Enter", "go", T=flag, frame_name='s: "loop"'),
        node("merge", "Merge", "enter", "next", T=flag, N="i: 2"),
        node("cond", "LoopCond", "merge"),
        node("switch", "Switch", "merge", "cond", T=flag),
        node("next", "NextIteration", "switch:1", T=flag),
        node("exit", "Exit", "switch", T=flag),
        node("started", "FIFOQueueV2", component_types=f"list {{ {flag} }}"),
        node("true", "Const", dtype=flag, value="tensor { dtype: DT_BOOL bool_val: true }"),
        node("announce", "QueueEnqueueV2", "started", "true", Tcomponents=f"list {{ {flag} }}"),
    ]
    (tmp_path / "loop.pbtxt").write_text("".join(nodes))
    session = Session(tmp_path / "loop.pbtxt", timeout=60)
    interrupt(session, "exit:0")
    assert session.run("exit:0", {"go:0": False}) == np.False_


def test_closing_ends_another_threads_run(graph: Graph, session: Session) -> None:
    with ThreadPoolExecutor() as pool:
        run = pool.submit(session.run, blocked_dequeue(graph))
        session.queue("started").dequeue()
        session.close()
        assert isinstance(run.exception(), errors.CancelledError)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_what_its_parent_has_run(graph: Graph) -> None:
    x = graph.placeholder("x", "float32")
    product, session = graph.op("MatMul", x, x), Session(graph, threads=2)

    def check() -> None:
        assert (session.run(product, {x: np.ones((300, 300))}) == 300).all()

    check()
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
