"""Serves a model's default signature over HTTP with Ray Serve.

    serve run --app-dir examples/python ray_serve:build model=examples/digits/model

POST a JSON object of inputs to http://127.0.0.1:8000/, and get one of outputs.
"""

import asyncio
import json

from ray import serve
from starlette.requests import Request
from starlette.responses import Response

import flowstone


class Predictor:
    def __init__(self, model: flowstone.Model) -> None:
        self.model = model

    async def __call__(self, request: Request) -> Response:
        try:
            # A run releases the GIL, so the replica keeps accepting requests meanwhile.
            outputs = await asyncio.to_thread(self.model, await request.json())
            status, answer = (
                200,
                json.dumps({k: v.tolist() for k, v in outputs.items()}, default=bytes.decode),
            )
        except (ValueError, flowstone.errors.InvalidArgumentError) as error:
            status, answer = 400, json.dumps({"error": str(error)})
        return Response(answer, status, media_type="application/json")


def build(arguments: dict[str, str]) -> serve.Application:
    """The model is pickled with the application, so replicas need no copy of its files."""
    model = flowstone.load(arguments["model"], threads=1)
    return serve.deployment(Predictor, num_replicas=int(arguments.get("replicas", 2))).bind(model)
