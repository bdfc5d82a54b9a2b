"""The series benchmark's peers, as their authors suggest using them. Each returns the test probabilities."""

from typing import Any

import numpy as np
import torch
from scipy.signal import butter, sosfiltfilt
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from samestep.readers.series.signal.recording import Array

_BANDS = ((1, 4), (4, 8), (8, 13), (13, 30), (30, 45))


def minirocket(train: Array, labels: Array, test: Array, seed: int) -> Any:
    from aeon.classification.convolution_based import MiniRocketClassifier

    threads = torch.get_num_threads()
    probabilities = MiniRocketClassifier(random_state=seed).fit(train, labels).predict_proba(test)
    torch.set_num_threads(threads)  # Numba shares OpenMP with torch, and leaves it set to all cores
    return probabilities


def xdawn_tangent_space(train: Array, labels: Array, test: Array) -> Any:
    from pyriemann.estimation import XdawnCovariances
    from pyriemann.tangentspace import TangentSpace

    steps = XdawnCovariances(nfilter=2, estimator="oas"), TangentSpace(), LogisticRegression(max_iter=1000)
    return make_pipeline(*steps).fit(train, labels).predict_proba(test)


def band_tangent_space(train: Array, labels: Array, test: Array, rate: float) -> Any:
    from pyriemann.estimation import Covariances
    from pyriemann.tangentspace import TangentSpace

    known, new = [], []
    for band in _BANDS:
        sections = butter(4, band, "bandpass", fs=rate, output="sos")
        tangent = make_pipeline(Covariances("oas"), TangentSpace())
        known.append(tangent.fit_transform(sosfiltfilt(sections, train)))
        new.append(tangent.transform(sosfiltfilt(sections, test)))
    return LogisticRegression(C=0.01, max_iter=1000).fit(np.hstack(known), labels).predict_proba(np.hstack(new))
