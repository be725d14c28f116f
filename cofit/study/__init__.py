"""Experiments for the paper's theorems: the named studies, and components for custom ones. See docs/studies.md."""

from cofit.study.diffusion import estimates
from cofit.study.graphs import Graphs
from cofit.study.literal import algorithm_1
from cofit.study.named import STUDIES
from cofit.study.outcome import Outcome
from cofit.study.prediction import predictions
from cofit.study.runner import run
from cofit.study.theory import quantities, regrets
from cofit.study.trial import Trial

__all__ = [
    "STUDIES",
    "Graphs",
    "Outcome",
    "Trial",
    "algorithm_1",
    "estimates",
    "predictions",
    "quantities",
    "regrets",
    "run",
]
