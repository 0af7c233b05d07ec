"""`hexp.browse`: the browser as a Jupyter widget, for which the kernel answers one request at a time."""

import copy
import json
import logging
import math
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import compress
from typing import Any, override

import anywidget
import numpy as np
import traitlets

from hexp.analysis.phrases import measure_phrase
from hexp.errors import InputError
from hexp.explanation import Explanation
from hexp.methods.explainer import explain
from hexp.methods.registry import DEFAULT_METHOD, METHODS
from hexp.models.classifier import Classifier, UnseenWords, check_model
from hexp.models.encodings.strings import delete_words
from hexp.models.identity import check_same_model
from hexp.progress import hide_progress
from hexp.runs.sources import RunSource, group_by_method
from hexp.scoring import Scorer
from hexp.summary import MAX_QUOTE_LENGTH, shorten_phrase
from hexp.text import Document, join_segments, split_text
from hexp.views.browser_data import (
    BrowserData,
    build_detail,
    build_run_data,
    convert_to_json_data,
    select_initial_run,
)
from hexp.views.html import bundle_script, read_asset

logger = logging.getLogger(__name__)

MODEL_CHECK_TEXT_COUNT = 3
_MASK_DESCRIPTIONS = {
    "del": "removed",
    "pad": "replaced by the pad token",
    "zero": "replaced by a zero embedding",
    "pad-hidden": "hidden from attention",
}

type Message = dict[str, Any]
"""A request from the front end, or a reply to it."""


class Browser(anywidget.AnyWidget):
    """The widget that `browse` returns.

    Attributes:
        runs: The explanations of each run.
        model: The classifier behind "What if", or None.
        edits: The explanations of the texts that were edited under "What if".
        data: The `BrowserData`, as one JSON string, which ipywidgets need not traverse.
        saved_state: The front end's filters, selection and drafts as JSON, from which it restarts after a reload.
    """

    _esm = bundle_script("widget")
    _css = read_asset("style.css")
    data = traitlets.Unicode().tag(sync=True)
    saved_state = traitlets.Unicode("{}").tag(sync=True)

    def __init__(self, runs: Mapping[str, Sequence[Explanation]], model: Classifier | None) -> None:
        self.runs = list(runs.values())
        self.model = model
        self.edits: list[Explanation] = []
        self._run_data = [
            copy.replace(run_data, model_notice=self._describe_model_mismatch(run))
            for run_data, run in zip(build_run_data(runs, has_model=model is not None), self.runs)
        ]
        labels = None if model is None else model.labels
        browser_data = BrowserData(self._run_data, initial_run=select_initial_run(self._run_data), labels=labels)
        super().__init__(data=json.dumps(convert_to_json_data(browser_data), separators=(",", ":")))
        self.on_msg(self._send_reply)

    @override
    def __repr__(self) -> str:
        return f"<Browser of {len(self._run_data[0].rows):,} texts>"

    def handle_request(self, request: Message) -> Message:
        """Answer the front end.

        Args:
            request: Its ``type`` is ``detail``, ``knock-out``, ``explain`` or ``measure``. ``run`` and ``row`` index
                an explanation, unless ``edit`` indexes one of `edits`.

        Returns:
            The reply. If anything raises, the model included, the reply is ``{"error": message}``, because an
            exception would reach only the kernel's log.
        """
        handlers = {
            "detail": self._get_detail,
            "knock-out": self._predict_knock_out,
            "explain": self._explain_edit,
            "measure": self._measure_driver,
        }
        try:
            with hide_progress(), warnings.catch_warnings(action="ignore", category=UnseenWords):
                return convert_to_json_data(handlers[request["type"]](request))
        except InputError as error:
            return {"error": str(error)}
        except Exception as error:
            logger.debug("The browser's request %r failed.", request, exc_info=True)
            return {"error": f"{type(error).__name__}: {error}"}

    def _send_reply(self, widget: Browser, request: Message, buffers: list[bytes]) -> None:
        self.send({**self.handle_request(request), "requestId": request["requestId"]})

    def _get_model(self) -> Classifier:
        if self.model is None:
            raise InputError("This needs the model. Pass `model` to hexp.browse.")
        return self.model

    def _get_explanation(self, request: Message) -> Explanation:
        edit = request.get("edit")
        return self.runs[request["run"]][request["row"]] if edit is None else self.edits[edit]

    def _describe_model_mismatch(self, explanations: Sequence[Explanation]) -> str | None:
        """Return a warning if a sample of `explanations` shows that they are not of the widget's model."""
        if self.model is None or not explanations:
            return None
        try:
            check_same_model(
                self.model,
                explanations[:: math.ceil(len(explanations) / MODEL_CHECK_TEXT_COUNT)],
                context=f"These results are from {self.model.name}",
                advice=f"They do not describe the explanations of {explanations[0].model}.",
            )
        except InputError as error:
            return str(error)
        return None

    def _get_detail(self, request: Message) -> Message:
        classes = self._run_data[request["run"]].classes
        return {"detail": build_detail(self._get_explanation(request), classes, request.get("target"))}

    def _predict_knock_out(self, request: Message) -> Message:
        """Mask the words at ``positions`` as the explanation did, and report the outputs before and after."""
        model = self._get_model()
        explanation = self._get_explanation(request)
        positions = tuple(sorted(request["positions"]))
        # Any word that the model reads can be knocked out, even one of a `fixed` text.
        settings = explanation.settings
        scorer = Scorer(model, explanation.document, mask=settings.get("mask"), replacement=settings.get("replacement"))
        kept = ~np.isin(scorer.positions, positions)[None]
        outputs = scorer.compute_outputs(kept)
        predicted_labels = compress(model.labels, scorer.predict_classes(kept, outputs)[0])

        masking = _MASK_DESCRIPTIONS[scorer.mask]
        if scorer.replacement is not None:
            masking = f"replaced by “{scorer.replacement}”"
        outcome = f"the prediction is {', '.join(predicted_labels) or 'no label'}"
        if model.output == "regression" and len(model.labels) == 1:
            outcome = f"the score is {outputs[0, 0]:.3g}"
        return {
            "sentence": f"With “{shorten_phrase(explanation, positions, MAX_QUOTE_LENGTH)}” {masking}, {outcome}.",
            "before": scorer.original_outputs.tolist(),
            "after": outputs[0].tolist(),
            "modelNotice": self._describe_model_mismatch([explanation]),
        }

    def _explain_edit(self, request: Message) -> Message:
        """Explain ``segments`` without the knocked-out ``positions``, with the settings of the earlier explanation."""
        earlier = self._get_explanation(request)
        method = earlier.method
        options = dict(earlier.settings)
        if method not in METHODS:  # A user's own algorithm is not stored.
            method = DEFAULT_METHOD
            options = {name: options.get(name) for name in ("mask", "replacement")}
        options["target"] = request["target"]
        if options.get("unit") == "custom":
            options["unit"] = "word"

        text = join_segments(request["segments"])
        if request["positions"]:
            edited = earlier.document if text == earlier.text else split_text(text, options.get("unit", "word"))
            text = delete_words(edited, _match_positions(earlier, edited, request["positions"]))
        if text == earlier.text:  # The words and the gold label apply only to the same text.
            word_lists = tuple(earlier.words[start:stop] for start, stop in earlier.document.segment_ranges)
            options["words"] = word_lists[0] if earlier.boundary is None else word_lists
            options["gold"] = earlier.gold if earlier.gold_labels is None else earlier.gold_labels
        elif options.get("versus") == "gold":
            options["versus"] = "runner-up"
        explanation = explain(self._get_model(), text, method, **options)
        self.edits.append(explanation)
        return {"edit": len(self.edits) - 1, "detail": build_detail(explanation, self._get_model().labels)}

    def _measure_driver(self, request: Message) -> Message:
        """Run `hexp.measure_phrase` for the driver at index ``driver``, on every text of the run."""
        run_data = self._run_data[request["run"]]
        texts = [join_segments(row.segments or ()) for row in run_data.rows]
        labels = [row.gold if row.gold is None or run_data.is_multi_label else row.gold[0] for row in run_data.rows]
        phrase = run_data.drivers[request["driver"]].phrase
        effect = measure_phrase(self._get_model(), texts, phrase, labels=labels if run_data.has_gold else None)
        return {"summary": effect.summary()}


def _match_positions(original: Explanation, edited: Document, positions: Collection[int]) -> set[int]:
    """Return the positions in `edited` of those words at `positions` in `original` that the edit kept."""
    blocks = SequenceMatcher(a=original.words, b=edited.words, autojunk=False).get_matching_blocks()
    return {block.b + offset for block in blocks for offset in range(block.size) if block.a + offset in positions}


def browse(explanations: RunSource, model: Classifier | None = None) -> Browser:
    """Create a Jupyter widget with an overview of a run, a list of its texts, and each text's tree and reasons.

    Args:
        explanations: A list of explanations, a run, or a run's directory. To compare methods or models side by side,
            pass several runs as a list or as a dict by name, or one list that mixes methods.
        model: The explained classifier. With it, the widget can knock out words, explain edited texts, and measure
            the effect of a driver.

    Returns:
        The widget.

    Raises:
        InputError: `explanations` is empty or holds something else, or `model` is not a classifier.
    """
    if isinstance(model, str | os.PathLike | Sequence):
        raise InputError(
            f"`model` must be a classifier from hexp.load, got {model!r:.60}. To compare runs, pass them as one list: "
            "hexp.browse([old_run, new_run])."
        )
    if model is not None:
        check_model(model)
    return Browser(group_by_method(explanations), model)
