"""Many sensor sites learn one model together, with no central data store."""

# The imports are lazy so that `cofit --help` loads no numerical library.
lazy import cofit.study as study
lazy from cofit.common.errors import InputError
lazy from cofit.common.prediction_error.predictor import Predictor
lazy from cofit.estimators.identifier import Identifier, StateSpace
lazy from cofit.estimators.polynomials import ARMAX, ARX, BJ, OE
lazy from cofit.estimators.rls import RLS
lazy from cofit.results.saved import SavedModel, load
lazy from cofit.runners.fitting import fit

__all__ = [
    "ARMAX",
    "ARX",
    "BJ",
    "OE",
    "RLS",
    "Identifier",
    "InputError",
    "Predictor",
    "SavedModel",
    "StateSpace",
    "fit",
    "load",
    "study",
]
