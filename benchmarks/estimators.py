"""Times scikit-learn's estimators on Arrays, beside the same calls on local NumPy arrays."""

import os

os.environ["SCIPY_ARRAY_API"] = "1"

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import sklearn
from sklearn import preprocessing
from sklearn.base import BaseEstimator, clone
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture
from sklearn.naive_bayes import GaussianNB

import opwire as ow
from report import Goal, heading, ms, row
from servers import each_device
from timing import median_seconds

ROWS, FEATURES, CLASSES, SMALL_ROWS = 200_000, 100, 5, 1000
# Both sides use the solver that works on any array. The number of iterations is fixed.
ESTIMATORS = [
    PCA(10, svd_solver="full"),
    PCA(10, svd_solver="covariance_eigh"),
    Ridge(solver="svd"),
    LinearDiscriminantAnalysis(),
    LogisticRegression(max_iter=20, tol=0),
    GaussianNB(),
    GaussianMixture(CLASSES, init_params="random", random_state=0, max_iter=3, tol=0),
    Nystroem(n_components=200, random_state=0),
    preprocessing.StandardScaler(),
    preprocessing.MinMaxScaler(),
    preprocessing.MaxAbsScaler(),
]


def samples(rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    y, spread = rng.integers(CLASSES, size=rows), np.linspace(0.5, 2, FEATURES)
    return (
        rng.normal(size=(rows, FEATURES)) + rng.normal(0, 0.2, (CLASSES, FEATURES))[y]
    ) * spread, y


def use(estimator: BaseEstimator, x: Any, y: Any) -> Any:
    """Fit, and then transform or predict the same rows."""
    with sklearn.config_context(array_api_dispatch=isinstance(x, ow.Array)):
        fitted = clone(estimator).fit(x, y)
        result = fitted.transform(x) if hasattr(fitted, "transform") else fitted.predict(x)
    ow.evaluate(result, vars(fitted))
    return result


def round_trips(client: ow.Client, work: Callable[[], object]) -> int:
    def finished() -> int:
        return sum(worker.finished_requests for worker in client.status().workers)

    before = finished()
    work()
    return finished() - before


def compare(client: ow.Client, estimator: BaseEstimator, rows: int) -> tuple[int, float, float]:
    local = samples(rows)
    ow.evaluate(remote := [*map(ow.asarray, local)])
    rivals = {"opwire": lambda: use(estimator, *remote), "NumPy": lambda: use(estimator, *local)}
    got, want = (np.asarray(rival()) for rival in rivals.values())
    assert np.isclose(got, want, 1e-5, 1e-5).mean() > 0.999  # A label may flip at a boundary.
    trips = round_trips(client, rivals["opwire"])
    return trips, *median_seconds(rivals, 3 if rows == ROWS else 9).values()


def name_of(estimator: BaseEstimator) -> str:
    solver = f", {estimator.svd_solver}" if isinstance(estimator, PCA) else ""
    return type(estimator).__name__ + solver


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    chosen = [e for e in ESTIMATORS if all(word in name_of(e) for word in sys.argv[1:])]
    for client in each_device():
        small = ("small: opwire, ms", "small: NumPy, ms")
        heading("Estimator", "Round trips", "opwire, ms", "NumPy, ms", "opwire / NumPy", *small)
        for estimator in chosen:
            trips, ours, theirs = compare(client, estimator, ROWS)
            few = compare(client, estimator, SMALL_ROWS)[1:]
            row(name := name_of(estimator), trips, *ms([ours, theirs]), ours / theirs, *ms(few))
            goal = f"{name} on {client.device}: opwire / NumPy"
            Goal(goal, ours / theirs, 1.5, is_ceiling=True).record()
