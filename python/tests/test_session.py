import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest

from flowstone import Graph, RunOptions, Session, errors


class Pair(NamedTuple):
    first: object
    second: object


def test_results_have_the_form_of_the_fetches(graph: Graph, session: Session) -> None:
    x = graph.placeholder("x", "int32", [])
    y, idle = graph.op("Square", x), graph.op("NoOp")
    fetches = {"a": [y, (x, idle)], "b": Pair(SimpleNamespace(name=y), []), "c": {}}
    result = session.run(fetches, {"x": 3})
    assert result == {"a": [9, (3, None)], "b": (9, []), "c": {}} and result["b"].first == 9
    assert session.run([idle, y], {x: 2}) == [None, 4]
    assert session.run([]) == []


@pytest.mark.parametrize(
    ("fetches", "feeds", "reason"),
    [
        ("squar:0", {}, "did you mean 'square'"),
        ("square:1", {}, "has no output 1"),
        ([None], {}, "expected the name of a tensor or node, got None"),
        ("square:0", {"nothing:0": 1}, "no node named 'nothing'"),
        ("square:0", {"x:0": [[1, 2, 3]]}, r"shape \[1,3\] for Tensor 'x:0'.* \[\?,2\]"),
    ],
)
def test_a_wrong_argument_is_named(
    graph: Graph, session: Session, fetches: object, feeds: dict[str, object], reason: str
) -> None:
    graph.op("Square", graph.placeholder("x", "float32", [None, 2]), name="square")
    with pytest.raises(ValueError, match=reason):
        session.run(fetches, feeds)


def test_a_failure_has_a_class_a_code_and_a_node(graph: Graph, session: Session) -> None:
    variable = graph.op("VariableV2", dtype="float32", shape=[], name="v")
    with pytest.raises(errors.FailedPreconditionError, match="uninitialized") as raised:
        session.run(graph.op("Neg", variable, name="reader"))
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.error_code, copy.node_name, copy.message) == (9, "reader", str(raised.value))


@pytest.mark.parametrize("limit", [{"timeout": 0.01}, {"options": RunOptions(timeout_in_ms=10)}])
def test_a_timeout_ends_a_wait(graph: Graph, session: Session, limit: dict[str, Any]) -> None:
    queue = graph.op("FIFOQueueV2", component_types=["int32"], name="jobs")
    with pytest.raises(errors.DeadlineExceededError, match="jobs"):
        session.run(graph.op("QueueDequeueV2", queue, component_types=["int32"]), **limit)


def test_a_graph_comes_from_bytes_an_object_or_a_file(graph: Graph, tmp_path: Path) -> None:
    joined = graph.op("ConcatV2", [graph.constant([1.5])] * 2, graph.constant(0))
    assert graph.spec(joined) == ("ConcatV2:0", "float32", (2,))
    (tmp_path / "graph.pb").write_bytes(graph.serialize())
    message = SimpleNamespace(SerializeToString=graph.serialize)
    for source in [
        graph.serialize(),
        message,
        tmp_path / "graph.pb",
        pickle.loads(pickle.dumps(graph)),
    ]:
        assert Session(source).run(joined).tolist() == [1.5, 1.5]


@pytest.mark.parametrize(
    ("value", "dtype"), [(1, "int32"), ([2**40], "int64"), (0.5, "float32"), ("a", "string")]
)
def test_a_constant_has_tensorflows_type(graph: Graph, value: object, dtype: str) -> None:
    assert graph.spec(graph.constant(value)).dtype == dtype


def test_files_are_closed_to_a_graph_until_allowed(graph: Graph, tmp_path: Path) -> None:
    (tmp_path / "note").write_text("hello")
    read = graph.op("ReadFile", graph.constant(str(tmp_path / "note")))
    with pytest.raises(errors.PermissionDeniedError, match="allow_read"):
        Session(graph).run(read)
    assert Session(graph, allow_read=tmp_path).run(read) == b"hello"


def test_training_resumes_from_a_checkpoint(graph: Graph, session: Session, tmp_path: Path) -> None:
    weight = graph.op("VarHandleOp", dtype="float32", shape=[], name="weight")
    value = graph.op("ReadVariableOp", weight, dtype="float32")
    counter = graph.op("VariableV2", dtype="int32", shape=[], name="counter")
    loss = graph.op("SquaredDifference", value, graph.constant(8.0))
    slope, unconnected = session.gradients(loss, [weight, graph.constant(0.0)])
    assert slope is not None and unconnected is None
    step = graph.op("ResourceApplyGradientDescent", weight, graph.constant(0.25), slope)
    session.run(graph.op("AssignVariableOp", weight, graph.constant(0.0)))
    session.run(graph.op("Assign", counter, graph.constant(5)))
    for global_step in [1, 2]:
        session.run(step)
        prefix = session.save(tmp_path / "new/model", global_step, max_to_keep=1)
    assert not list(tmp_path.glob("new/model-1*"))

    session.run(step)
    assert session.run(value) == 7
    session.restore(prefix)
    assert session.run(value) == 6
    resumed = Session(tmp_path / "new")
    resumed.run(step)
    assert resumed.run([value, counter]) == [7, 5]
    with pytest.raises(errors.NotFoundError, match="nowhere"):
        session.restore(tmp_path / "nowhere")


def test_the_device_is_chosen_by_name_and_reports_its_work() -> None:
    graph = Graph()
    x = graph.placeholder("x", "float32")
    y = graph.op("Square", x)
    assert Session(graph, device="cpu").metrics().gpu is None
    with pytest.raises(errors.InvalidArgumentError, match="got 'tpu'"):
        Session(graph, device="tpu")
    try:
        session = Session(graph, device="gpu", gpu_memory_limit=4096)
    except errors.UnavailableError:
        pytest.skip("there is no GPU")
    assert session.run(y, {x: [2.0, 3.0]}).tolist() == [4.0, 9.0]
    done = session.metrics().gpu
    assert done is not None
    assert (done.kernels, done.uploads, done.downloads, done.memory_limit) == (1, 1, 1, 4096)
    with pytest.raises(errors.ResourceExhaustedError, match="4096 bytes"):
        session.run(y, {x: [1.0] * 2000})
