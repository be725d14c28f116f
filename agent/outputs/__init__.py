"""The records that an agent emits: forecasts, estimates and alarms. See docs/outputs.md."""

from cofit.agent.outputs.delivery.destinations import prepare_files
from cofit.agent.outputs.pipeline import OutputPipeline

__all__ = ["OutputPipeline", "prepare_files"]
