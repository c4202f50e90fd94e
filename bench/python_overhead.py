"""Times the import and a trivial `Session.run` of `flowstone` or `tensorflow`.

python bench/python_overhead.py flowstone
"""

import importlib
import sys
import time
import timeit

import numpy as np

# y = x + x, for a float32 placeholder x.
GRAPH = (
    b"\n\x1d\n\x01x\x12\x0bPlaceholder*\x0b\n\x05dtype\x12\x020\x01"
    b"\n\x19\n\x01y\x12\x05AddV2\x1a\x01x\x1a\x01x*\x07\n\x01T\x12\x020\x01"
)
CALLS = 2000


def main(package: str) -> None:
    start = time.perf_counter()
    module = importlib.import_module(package)
    print(f"import after NumPy: {(time.perf_counter() - start) * 1e3:.1f} ms")
    if package == "tensorflow":
        v1 = module.compat.v1
        with v1.Graph().as_default() as graph:
            v1.import_graph_def(v1.GraphDef.FromString(GRAPH), name="")
        session = v1.Session(graph=graph)
    else:
        session = module.Session(GRAPH)
    feeds = {"x:0": np.ones(4, np.float32)}
    assert session.run("y:0", feeds).tolist() == [2] * 4
    rounds = timeit.repeat(lambda: session.run("y:0", feeds), number=CALLS, repeat=9)
    low, median, high = np.percentile(rounds, [0, 50, 100]) / CALLS * 1e6
    print(f"Session.run: {median:.2f} us (from {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main(sys.argv[1])
