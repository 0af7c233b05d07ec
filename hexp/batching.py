"""Batches that are shared between texts.

A method requests a few rows at a time, and a model is several times slower per row on small batches. So each text is
explained in a greenlet that is suspended when it needs the model. Once all are suspended, their rows run as one
request. A GPU gets a request as soon as it fills a batch, and computes it while the other texts prepare theirs.
A new text starts whenever a result is yielded, so batches stay full. Everything runs on the calling thread.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np
from greenlet import getcurrent, greenlet

from hexp.models.classifier import Classifier
from hexp.models.encodings.base import Row
from hexp.progress import ProgressCallback

type ModelRunner = Callable[[Classifier, Sequence[Row], ProgressCallback], np.ndarray]
"""`Classifier.run`, or a substitute that waits for a shared batch. If the rows fail, it raises their error."""
type _Resume = tuple[greenlet, object]
"""A greenlet, and the value to send to it or the exception to raise in it."""


def iter_with_shared_batches[Result](chunks: Iterable[Sequence[Callable[[ModelRunner], Result]]]) -> Generator[Result]:
    """Run functions concurrently in a sliding window, and combine their requests to each model.

    Args:
        chunks: The functions. A chunk is not a barrier: its length is the size of the window while its functions
            start. The window holds every function that has started and whose result has not been yielded.

    Yields:
        The functions' results, in order.
    """
    scheduler = _Scheduler()
    window: deque[greenlet] = deque()
    try:
        for chunk in chunks:
            for function in chunk:
                while len(window) >= len(chunk):
                    yield scheduler.wait_for_result(window[0])
                    window.popleft()
                if len(chunk) == 1:
                    yield function(Classifier.run)
                else:
                    window.append(scheduler.start_function(function))
        while window:
            yield scheduler.wait_for_result(window[0])
            window.popleft()
    finally:
        for child in window:
            if child:  # It has started and has not finished.
                child.throw()


class _Scheduler:
    """Resumes the greenlets whose outputs have arrived, and submits their next requests."""

    def __init__(self) -> None:
        self._ready: deque[_Resume] = deque()
        self._submitted: list[Callable[[], list[_Resume]]] = []
        self._results: dict[greenlet, Any] = {}

    def start_function(self, function: Callable[[ModelRunner], object]) -> greenlet:
        parent = getcurrent()
        child = greenlet(function)
        child.gr_context = copy_context()
        self._ready.append((child, lambda model, rows, advance: parent.switch(model, rows)))
        return child

    def wait_for_result(self, child: greenlet) -> Any:
        while child not in self._results:
            requests = self._collect_requests()
            for wait_for_responses in self._submitted:
                self._ready += wait_for_responses()
            self._submitted = []
            for model, model_requests in requests.items():
                wait_for_responses = _submit_requests(model, model_requests)
                if model.backend.is_asynchronous:
                    self._submitted.append(wait_for_responses)
                else:
                    self._ready += wait_for_responses()
        return self._results.pop(child)

    def _collect_requests(self) -> Mapping[Classifier, Mapping[greenlet, Sequence[Row]]]:
        """Resume ready greenlets until none is left, or until their rows fill the batch of a GPU."""
        requests: dict[Classifier, dict[greenlet, Sequence[Row]]] = defaultdict(dict)
        row_count = 0
        while self._ready:
            child, response = self._ready.popleft()
            value: Any = child.throw(response) if isinstance(response, Exception) else child.switch(response)
            if child.dead:
                self._results[child] = value
                continue
            model, rows = value
            requests[model][child] = rows
            row_count += len(rows)
            if row_count >= model.batch_size and model.backend.is_asynchronous:
                break
        return requests


def _submit_requests(model: Classifier, requests: Mapping[greenlet, Sequence[Row]]) -> Callable[[], list[_Resume]]:
    """Start `requests` as one, and return a function that waits for each greenlet's outputs or exception."""

    def isolate_error(error: Exception) -> list[_Resume]:
        if len(requests) == 1:
            return [(child, error) for child in requests]
        return [_submit_requests(model, {child: rows})()[0] for child, rows in requests.items()]

    def wait_for_responses() -> list[_Resume]:
        try:
            outputs = wait_for_outputs()
        except Exception as error:
            return isolate_error(error)
        split_indices = np.cumsum([len(rows) for rows in requests.values()])[:-1]
        return list(zip(requests, np.split(outputs, split_indices)))

    try:
        wait_for_outputs = model.submit([row for rows in requests.values() for row in rows])
    except Exception as error:
        return partial(isolate_error, error)
    return wait_for_responses
