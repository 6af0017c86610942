"""Score a trained network, and write what its run folder keeps."""

import heapq
from typing import Any

import numpy as np

from keras_resnet.config.stored import RunRecord
from keras_resnet.data.dataset import Split
from keras_resnet.errors import Diverged
from keras_resnet.files import replacing
from keras_resnet.inference.explain import grad_cam
from keras_resnet.inference.scores import score
from keras_resnet.models.cost import total
from keras_resnet.runs import MODEL_FILE
from keras_resnet.training.checkpoint import DIVERGED
from keras_resnet.training.session import Session

SHOWN_MISTAKES = 12


def measure(session: Session, parts: tuple[str, ...], seconds: float) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The metrics of the named splits, and the probabilities behind them."""
    data, cost = session.job.data, total(session.model)
    guesses = {part: session.classifier.predict(data.splits[part]) for part in parts if part in data.splits}
    if not all(np.isfinite(each).all() for each in guesses.values()):
        raise Diverged(DIVERGED.format(step=session.job.plan.recipe.steps))
    metrics: dict[str, Any] = {
        part: score(p, data.splits[part].labels, data.class_names) for part, p in guesses.items()
    }
    metrics |= {f"{part}_top1": metrics[part]["top1"] for part in guesses}
    metrics |= {"parameters": cost.parameters, "multiply_adds": cost.multiply_adds, "train_seconds": round(seconds, 2)}
    return metrics, guesses


def save_model(session: Session) -> None:
    with replacing(session.folder / MODEL_FILE) as scratch:
        session.model.save(scratch)


def write_report(session: Session, record: RunRecord, guesses: dict[str, np.ndarray]) -> None:
    from keras_resnet.reports.run_report import write_run_report

    part = next((part for part in ("test", "val") if part in guesses), None)
    pairs, mistakes = [], []
    if part:
        split = session.job.data.splits[part]
        pairs = list(zip(split.labels.tolist(), guesses[part].argmax(1).tolist(), strict=True))
        mistakes = _mistakes(session, split, guesses[part])
    write_run_report(session.folder, record, session.log.rows, part, pairs, mistakes)


def _mistakes(session: Session, split: Split, probabilities: np.ndarray) -> list[Any]:
    from keras_resnet.reports.run_report import Mistake

    guess, confidence, names = probabilities.argmax(1), probabilities.max(1), session.job.data.class_names
    worst = heapq.nlargest(SHOWN_MISTAKES, np.flatnonzero(guess != split.labels).tolist(), key=confidence.item)
    if not worst:
        return []
    views = np.stack([session.classifier.view(split.image(index)) for index in worst])
    return [
        Mistake(split.names[i], names[split.labels[i]], names[guess[i]], float(confidence[i]), view, heat)
        for i, view, heat in zip(worst, views, grad_cam(session.model, views, guess[worst]), strict=True)
    ]
