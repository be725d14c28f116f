"""Models turn readings into regression rows. Code outside this package does not depend on the model kind."""

from cofit.common.config.model import ModelConfig
from cofit.common.config.values import format_duration, parse_duration
from cofit.common.errors import InputError
from cofit.common.limits import MAX_LAG, MAX_TERMS
from cofit.common.models.base import Model as Model
from cofit.common.models.features import FeatureModel
from cofit.common.models.filtered import FilteredModel
from cofit.common.models.regression import LagModel, StaticModel

KINDS: dict[str, type[Model]] = {
    "arx": LagModel,
    "fir": LagModel,
    "linear": StaticModel,
    "features": FeatureModel,
    "armax": FilteredModel,
    "oe": FilteredModel,
    "bj": FilteredModel,
}


def build_model(config: ModelConfig, interval: float | None = None) -> Model:
    """Return the model of `config` for sources with `interval` seconds per step, or raise InputError."""
    model_class = FilteredModel if config.is_filtered else KINDS[config.kind]
    model = model_class(config, convert_horizon_to_steps(config.horizon, interval), interval)
    if (term_count := model.count_terms(model.highest_order)) > MAX_TERMS:
        raise InputError(
            f"model.order: the model would have {term_count:,} terms, and the limit is {MAX_TERMS:,}; lower it"
        )
    if config.initial is not None:
        _ = model.initial  # validates model.initial now instead of at the first solve
    return model


def is_lagged_model(config: ModelConfig) -> bool:
    """Return `Model.is_lagged` for `config`, which does not require the interval of the sources."""
    return KINDS[config.kind].is_lagged


def check_model(config: ModelConfig) -> None:
    """Raise InputError for any error in `config` that can be detected before a source is opened."""
    build_model(config, parse_duration(config.horizon))


def convert_horizon_to_steps(horizon: int | str, interval: float | None) -> int:
    """Return `horizon` in steps of `interval` seconds. A duration must be a whole number of steps."""
    if isinstance(horizon, int):
        return horizon
    if interval is None:
        raise InputError(f"model.horizon: {horizon!r} needs timestamps; set source.time, or give a number of steps")
    steps: float = parse_duration(horizon) / interval
    if abs(steps - round(steps)) > 1e-6 * steps or steps > MAX_LAG:
        raise InputError(
            f"model.horizon: {horizon!r} must be a whole number of steps of {format_duration(interval)}, "
            f"at most {MAX_LAG:,}; change it or source.step"
        )
    return round(steps)
