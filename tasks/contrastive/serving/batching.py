"""The one thread that runs the model. What is asked while it works becomes its next batch, so no request idles."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.engine.toolkit import full_float32
from samestep.tasks.common.dual_encoder.encoder import Encoder
from samestep.tasks.contrastive.index.searching import Index, Nearest

Query = str | np.ndarray | int  # a text, an image's pixels, or an item of the index


class Answer(NamedTuple):
    vector: np.ndarray
    nearest: Nearest
    tokens: int  # of a text


class _Job(NamedTuple):
    query: Query
    top: int
    future: Future[Answer]


class Batcher:
    def __init__(self, model: Encoder, index: Index, batch_size: int) -> None:
        self.model, self.index, self.batch_size = model, index, batch_size
        self._jobs = SimpleQueue[_Job | None]()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, query: Query, top: int = 0) -> Future[Answer]:
        """With a `top`, the index is searched too. An item has no vector of the model's width, so it needs one."""
        job = _Job(query, top, Future())
        self._jobs.put(job)
        return job.future

    async def ask(self, query: Query, top: int = 0) -> Answer:
        return await asyncio.wrap_future(self.submit(query, top))

    def close(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self) -> None:
        # Autocast keeps its bf16 copies of the weights until the outermost block ends. Making them for each query
        # would take longer than the query.
        with full_float32(self.model.device):
            while True:
                jobs = [self._jobs.get()]
                with suppress(Empty):
                    while len(jobs) < self.batch_size:
                        jobs.append(self._jobs.get_nowait())
                if wanted := [job for job in jobs if job and job.future.set_running_or_notify_cancel()]:
                    self._settle(wanted)
                if any(job is None for job in jobs):
                    return

    def _settle(self, jobs: Sequence[_Job]) -> None:
        """A batch that fails is halved until the query at fault is alone. That also helps where memory ran out."""
        try:
            answers = self._answers(jobs)
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].future.set_exception(error)
                return
        else:
            for job, answer in zip(jobs, answers, strict=True):
                job.future.set_result(answer)
            return
        self._settle(jobs[: len(jobs) // 2])
        self._settle(jobs[len(jobs) // 2 :])

    def _answers(self, jobs: Sequence[_Job]) -> list[Answer]:
        vectors = self._vectors([job.query for job in jobs])
        nearest: dict[int, Nearest] = {}
        if searching := [at for at, job in enumerate(jobs) if job.top]:
            queries = torch.stack([vectors[at][: self.index.vectors.shape[1]] for at in searching])
            nearest = dict(zip(searching, self.index.nearest(queries, max(job.top for job in jobs)), strict=True))
        return [
            Answer(vector.cpu().numpy(), nearest.get(at, [])[: job.top], 0 if job.top else self._tokens(job.query))
            for at, (job, vector) in enumerate(zip(jobs, vectors, strict=True))
        ]

    def _vectors(self, queries: Sequence[Any]) -> list[Tensor]:
        texts = list(dict.fromkeys(each for each in queries if isinstance(each, str)))
        of_text: dict[str, Tensor] = dict(zip(texts, self.model.encode_texts(texts) if texts else (), strict=True))
        pixels = [each for each in queries if isinstance(each, np.ndarray)]
        of_images: Iterator[Tensor] = iter(self.model.encode_pixels(np.stack(pixels)) if pixels else ())

        def vector_of(query: Query) -> Tensor:
            if isinstance(query, int):
                return self.index.vectors[query]
            return of_text[query] if isinstance(query, str) else next(of_images)

        return list(map(vector_of, queries))

    def _tokens(self, query: Query) -> int:
        """Here, because a tokenizer must not be used by two threads."""
        return len(self.model.tokenizer(query, verbose=False)["input_ids"]) if isinstance(query, str) else 0
