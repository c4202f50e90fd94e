"""Batch inference on a Ray cluster. It needs `pip install flowstone[ray]`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

try:
    import ray
    import ray.data
except ModuleNotFoundError as cause:
    raise ModuleNotFoundError("flowstone.ray needs: pip install 'flowstone[ray]'") from cause

import numpy as np

from flowstone._convert import wrong
from flowstone._model import Bundle, Model, Signature, load, pack, unpack
from flowstone._session import StrPath

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["predict"]


def predict(
    dataset: ray.data.Dataset,
    model: Model | StrPath,
    *,
    signature: str | None = None,
    inputs: Mapping[str, str] | None = None,
    keep: Sequence[str] | None = None,
    batch_size: int = 256,
    workers: int | tuple[int, int] | None = None,
    threads: int = 1,
    **options: Any,
) -> ray.data.Dataset:
    """Adds a stage that runs a model on each batch, and gives a column for each of its outputs.

    The model travels through Ray's object store, and each worker loads it once. If a worker dies,
    Ray starts another and repeats the unfinished batches.

    Args:
        model: a model, or the path of one on this machine.
        signature: the signature to call, if not the default one.
        inputs: the column for each input whose key is not its column's name.
        keep: the columns to pass on. By default, those that are not inputs.
        workers: their number, or its least and most. By default Ray adds them as it can.
        threads: the cores that each worker reserves and uses.
        options: passed to `Dataset.map_batches`.
    """
    if threads < 1:
        raise wrong(f"a worker needs at least one thread, got {threads}")
    if not isinstance(model, Model):
        model = load(model)
    chosen, inputs = _choose(model, signature), dict(inputs or {})
    if unknown := inputs.keys() - chosen.inputs.keys():
        raise wrong(f"the signature takes {list(chosen.inputs)}, and not {sorted(unknown)}")
    bundle = pack(model)
    shipped = ray.put(bundle._replace(settings=bundle.settings._replace(threads=threads)))
    least, most = workers if isinstance(workers, tuple) else (workers, workers)
    return dataset.map_batches(
        _Predict,
        fn_constructor_args=(shipped, signature, inputs, [keep] if isinstance(keep, str) else keep),
        batch_size=batch_size,
        batch_format="numpy",
        zero_copy_batch=True,
        compute=ray.data.ActorPoolStrategy(min_size=least, max_size=most),
        num_cpus=threads,
        **options,
    )


def _choose(model: Model, name: str | None) -> Signature:
    if name is not None and name not in model.signatures:
        raise wrong(f"there is no signature '{name}'; the model has {list(model.signatures)}")
    return model.default_signature if name is None else model.signatures[name]


class _Predict:
    def __init__(
        self,
        shipped: ray.ObjectRef[Bundle],
        signature: str | None,
        inputs: Mapping[str, str],
        keep: Sequence[str] | None,
    ) -> None:
        self.signature = _choose(unpack(ray.get(shipped)), signature)
        self.columns = {key: inputs.get(key, key) for key in self.signature.inputs}
        self.keep = keep

    def __call__(self, batch: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        keep = self.keep
        if keep is None:
            keep = [column for column in batch if column not in self.columns.values()]
        needed = [c for key, c in self.columns.items() if key not in self.signature._defaults]
        if missing := [column for column in [*needed, *keep] if column not in batch]:
            raise wrong(f"the dataset has the columns {list(batch)}, and not {missing}")
        if clashes := [column for column in keep if column in self.signature.outputs]:
            raise wrong(f"{clashes} would be both kept and output; rename it, or narrow `keep`")

        fed = {key: batch[column] for key, column in self.columns.items() if column in batch}
        outputs = self.signature(fed)
        rows = len(next(iter(batch.values())))
        for key, value in outputs.items():
            if np.shape(value)[:1] != (rows,):
                raise wrong(f"output '{key}' has shape {np.shape(value)} for {rows} rows")
        return {column: batch[column] for column in keep} | outputs
