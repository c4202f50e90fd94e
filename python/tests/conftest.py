from pathlib import Path

import pytest

import flowstone

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits/model"


def node(name: str, op: str, *inputs: str, **attrs: str) -> str:
    edges = "".join(f'input: "{edge}" ' for edge in inputs)
    values = "".join(f'attr {{ key: "{k}" value {{ {v} }} }} ' for k, v in attrs.items())
    return f'node {{ name: "{name}" op: "{op}" {edges}{values}}}\n'


def port(side: str, key: str, name: str, dtype: str) -> str:
    shape = "tensor_shape { dim { size: -1 } }"
    return f'{side} {{ key: "{key}" value {{ name: "{name}" dtype: {dtype} {shape} }} }}\n'


@pytest.fixture
def vocabulary(tmp_path: Path) -> Path:
    """A SavedModel that looks words up in an asset, and has a second signature."""
    text, integer = "type: DT_STRING", "type: DT_INT64"
    nodes = [
        node("file", "Placeholder", dtype=text),
        node("unread", "Placeholder", dtype=text),
        node("word", "Placeholder", dtype=text, shape="shape { dim { size: -1 } }"),
        node("absent", "Const", dtype=integer, value="tensor { dtype: DT_INT64 int64_val: -1 }"),
        node("table", "HashTableV2", key_dtype=text, value_dtype=integer),
        node(
            "init", "InitializeTableFromTextFileV2", "table", "file",
            key_index="i: -2", value_index="i: -1",
        ),
        node("id", "LookupTableFindV2", "table", "word", "absent", Tin=text, Tout=integer),
        node("twice", "Add", "word", "word", T=text),
    ]  # fmt: skip
    word = port("inputs", "word", "word:0", "DT_STRING")
    folder = tmp_path / "vocabulary"
    (folder / "assets").mkdir(parents=True)
    (folder / "assets/words.txt").write_text("flow\nstone\n")
    (folder / "saved_model.pbtxt").write_text(f"""meta_graphs {{
        meta_info_def {{ tags: "serve" }}
        graph_def {{ {"".join(nodes)} versions {{ producer: 119 }} }}
        collection_def {{ key: "saved_model_main_op" value {{ node_list {{ value: "init" }} }} }}
        asset_file_def {{ tensor_info {{ name: "file:0" }} filename: "words.txt" }}
        asset_file_def {{ tensor_info {{ name: "unread:0" }} filename: "missing.txt" }}
        signature_def {{ key: "serving_default"
            value {{ {word} {port("outputs", "id", "id:0", "DT_INT64")} }} }}
        signature_def {{ key: "repeat"
            value {{ {word} {port("outputs", "twice", "twice", "DT_STRING")} }} }}
    }}""")
    return folder


@pytest.fixture
def graph() -> flowstone.Graph:
    return flowstone.Graph()


@pytest.fixture
def session(graph: flowstone.Graph) -> flowstone.Session:
    # A test that would hang fails instead.
    return flowstone.Session(graph, timeout=60)
