"""The named studies."""

from cofit.study.named.base import Study
from cofit.study.named.comparisons import CooperationStudy, NetworkStudy, NeuralStudy
from cofit.study.named.coverage import CoverageStudy
from cofit.study.named.theorems import ConvergenceStudy, FeedbackStudy, RegretStudy, WeakExcitationStudy

STUDIES: dict[str, Study] = {
    "cooperation": CooperationStudy(),
    "convergence": ConvergenceStudy(),
    "weak-excitation": WeakExcitationStudy(),
    "regret": RegretStudy(),
    "feedback": FeedbackStudy(),
    "network": NetworkStudy(),
    "neural": NeuralStudy(),
    "coverage": CoverageStudy(),
}
