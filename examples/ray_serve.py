"""Serves an archive with Ray Serve: one replica for each GPU, and dynamic batching in each.

    pip install "ray[serve]"
    serve run examples.ray_serve:build archive=model.fx2trt
    curl localhost:8000 -d '{"input": [0.5, 1.0, 2.0]}'

A request is one sample: each input by name, without the batch dimension. The model must be lowered with
`max_batch_size`, and must treat the samples of a batch independently. The fields of `Settings` are further arguments.
Without a GPU, add `device=cpu`, and save the archive `with_reference`.
"""

import asyncio
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse

import fx2trt

Sample = list[torch.Tensor]
MAX_ONGOING_REQUESTS = 256


class Settings(BaseModel, extra="forbid"):
    archive: Path
    """The archive's path, which must be the same on every node."""
    device: Literal["cuda", "cpu"] = "cuda"
    """With "cpu", an archive saved `with_reference` runs in the reference evaluator."""
    replicas: int = torch.cuda.device_count() or 1
    wait: float = 0.005
    """How many seconds a batch may wait to fill."""


@serve.deployment(max_ongoing_requests=MAX_ONGOING_REQUESTS)
class Model:
    def __init__(self, archive: Path, device: str, wait: float) -> None:
        self.model = fx2trt.load(archive, device=device)
        self.specs = self.model.input_specs
        if self.model.signature.writes or not all(spec.shape and spec.shape[0] == -1 for spec in self.specs.values()):
            raise ValueError("To be batched, a model must change no state, and each input needs a dynamic dimension 0.")
        largest = min(max(shape[0] for _, _, shape in spec.shape_ranges) for spec in self.specs.values())
        self.answer.set_max_batch_size(min(largest, MAX_ONGOING_REQUESTS))
        self.answer.set_batch_wait_timeout_s(wait)

    async def __call__(self, request: Request) -> JSONResponse:
        try:
            sample = self.parse(await request.json())
        except (ValueError, TypeError) as error:
            return JSONResponse({"error": str(error)}, 400)
        return await self.answer(sample)

    def parse(self, body: Any) -> Sample:
        if not isinstance(body, dict) or body.keys() != self.specs.keys():
            raise ValueError(f"A request is a JSON object with the keys {list(self.specs)}.")
        sample = []
        for name, spec in self.specs.items():
            given = torch.from_numpy(np.array(body[name]))
            sample.append(given.to(spec.dtype))
            if not spec.dtype.is_floating_point and not torch.equal(sample[-1].to(given.dtype), given):
                raise ValueError(f"{name} holds values that are not {spec.dtype}.")
        return sample

    @serve.batch
    async def answer(self, samples: list[Sample]) -> list[JSONResponse]:
        """Answers the requests that Ray has batched, with one call for each group of equal shapes."""
        groups = defaultdict(list)
        for index, sample in enumerate(samples):
            groups[tuple(tensor.shape for tensor in sample)].append(index)
        responses: dict[int, JSONResponse] = {}
        for indices in groups.values():
            answers = await asyncio.to_thread(self.run, [samples[index] for index in indices])
            responses.update(zip(indices, answers, strict=True))
        return [responses[index] for index in range(len(samples))]

    def run(self, samples: list[Sample]) -> list[JSONResponse]:
        """Runs one batch. If it fails, splits it in half until the bad request is isolated."""
        try:
            outputs = self.model.run_flat([torch.stack(tensors) for tensors in zip(*samples, strict=True)])
        except fx2trt.Fx2TrtError as error:
            if len(samples) == 1:
                return [JSONResponse({"error": str(error)}, 400 if isinstance(error, fx2trt.InputError) else 500)]
            return self.run(samples[: len(samples) // 2]) + self.run(samples[len(samples) // 2 :])
        named = dict(zip(self.model.signature.output_paths, outputs, strict=True))
        if any(output.shape[:1] != (len(samples),) for output in outputs):
            raise ValueError("To be batched, a model must return the batch as dimension 0 of each output.")
        headers = {"x-batch-size": str(len(samples)), "x-replica": serve.get_replica_context().replica_tag}
        return [respond({name: output[row] for name, output in named.items()}, headers) for row in range(len(samples))]


def respond(outputs: dict[str, torch.Tensor], headers: dict[str, str]) -> JSONResponse:
    try:
        return JSONResponse({name: output.tolist() for name, output in outputs.items()}, headers=headers)
    except ValueError:
        return JSONResponse({"error": "The result holds a NaN or an infinity, which JSON lacks."}, 422, headers)


def build(settings: Settings) -> serve.Application:
    # Each replica sees only its own GPU, so "cuda" is a different device in each.
    resources = {"num_gpus": 0 if settings.device == "cpu" else 1}
    deployment = Model.options(num_replicas=settings.replicas, ray_actor_options=resources)
    return deployment.bind(settings.archive.resolve(), settings.device, settings.wait)
