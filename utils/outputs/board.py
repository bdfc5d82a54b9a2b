"""TensorBoard's event file. torch's writer has a thread, in which a full disk is a traceback that nothing can catch."""

import os
import time
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any


class Board:
    def __init__(self, folder: Path, purge_step: int | None = None) -> None:
        """TensorBoard forgets what earlier files hold from `purge_step` on."""
        self._events: Any = import_module("tensorboard.compat.proto.event_pb2")
        self._summary: Any = import_module("tensorboard.compat.proto.summary_pb2").Summary
        records: Any = import_module("tensorboard.summary.writer.record_writer")
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        path = folder / f"events.out.tfevents.{seconds:010}.~{nanoseconds:09}.{os.getpid()}"
        self._writer = records.RecordWriter(path.open("wb", buffering=0))
        self._add(file_version="brain.Event:2")
        if purge_step is not None:
            self._add(step=purge_step, session_log=self._events.SessionLog(status=self._events.SessionLog.START))

    def add_scalars(self, values: Mapping[str, float], step: int) -> None:
        scalars = [self._summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._add(step=step, summary=self._summary(value=scalars))

    def add_png(self, name: str, png: bytes, size: tuple[int, int], step: int) -> None:
        image = self._summary.Image(width=size[0], height=size[1], encoded_image_string=png)
        self._add(step=step, summary=self._summary(value=[self._summary.Value(tag=name, image=image)]))

    def close(self) -> None:
        self._writer.close()

    def _add(self, **fields: Any) -> None:
        self._writer.write(self._events.Event(wall_time=time.time(), **fields).SerializeToString())
