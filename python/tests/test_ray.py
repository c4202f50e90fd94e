"""A real Ray cluster of two nodes, on the loopback address."""

import json
import os
import runpy
import shutil
import signal
import socket
import tempfile
from collections.abc import Iterator
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from conftest import DIGITS, ROOT

import flowstone

pytestmark = pytest.mark.skipif(find_spec("ray") is None, reason="needs flowstone[ray]")
LOOPBACK = "127.0.0.1"


@pytest.fixture(scope="module", autouse=True)
def cluster() -> Iterator[None]:
    # Ray's socket paths must be short, which pytest's folders are not.
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as home:
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Despite its name, this is what keeps Ray on the loopback address on any system.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        # A busy machine needs longer than Serve's 5 seconds to start a proxy.
        patch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
        import ray
        from ray.cluster_utils import Cluster

        # Even with the dashboard and statistics off, this process would ask cloud metadata services
        # where it runs, and tell Ray's makers that statistics are off. Nothing here needs it.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        nodes = Cluster()
        try:
            for _ in range(2):
                nodes.add_node(num_cpus=2, node_ip_address=LOOPBACK, include_dashboard=False)
            ray.init(address=nodes.address, _node_ip_address=LOOPBACK, log_to_driver=False)
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == [LOOPBACK] * 2
            yield
        finally:
            ray.shutdown()
            nodes.shutdown()


def test_every_row_arrives_once_though_a_worker_is_killed(tmp_path: Path) -> None:
    import ray.data

    from flowstone.ray import predict

    model = flowstone.load(shutil.copytree(DIGITS, tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    images = np.random.default_rng(0).integers(0, 256, (600, 8, 8, 1), np.uint8)
    victim = tmp_path / "victim"

    def read(batch: dict[str, Any]) -> dict[str, Any]:
        """Ray fuses this into the stage, so it runs in the worker that holds the model."""
        if 300 in batch["id"] and not victim.exists():
            victim.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        node = ray.get_runtime_context().get_node_id()
        rows = len(batch["id"])
        worker = {"node": np.full(rows, node), "process": np.full(rows, os.getpid())}
        return batch | worker | {"pixels": images[batch["id"]]}

    dataset = ray.data.range(600, override_num_blocks=30).materialize().map_batches(read)
    scored = predict(dataset, model, inputs={"image": "pixels"}, batch_size=20, workers=3)
    rows = sorted(scored.take_all(), key=lambda row: row["id"])

    assert "MapBatches(read)->MapBatches(_Predict)" in scored.stats()
    assert [row["id"] for row in rows] == list(range(600))
    assert rows[300]["process"] != int(victim.read_text())
    assert len({row["node"] for row in rows}) == 2
    expected = model(images)["probabilities"]
    np.testing.assert_allclose([row["probabilities"] for row in rows], expected, atol=1e-5)


def test_the_serve_example_answers_over_http() -> None:
    from ray import serve

    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    example = runpy.run_path(str(ROOT / "examples/python/ray_serve.py"))
    serve.start(proxy_location="HeadOnly", http_options={"host": LOOPBACK, "port": port})
    try:
        serve.run(example["build"]({"model": str(DIGITS), "replicas": "1"}))
        images = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 1))
        answers = []
        for body in [json.dumps({"image": images.tolist()}), json.dumps({"picture": 1}), "{"]:
            connection = HTTPConnection(LOOPBACK, port, timeout=60)
            connection.request("POST", "/", body)
            response = connection.getresponse()
            answers.append((response.status, json.load(response)))
    finally:
        serve.shutdown()
    assert [status for status, _ in answers] == [200, 400, 400]
    expected = flowstone.load(DIGITS)(images)["probabilities"]
    np.testing.assert_allclose(answers[0][1]["probabilities"], expected, atol=1e-5)
    assert "'picture' is unknown" in answers[1][1]["error"]
