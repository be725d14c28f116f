"""A stand-in for OutputPipeline, for `InProcessNetwork.outputs`."""


class StubOutputs:
    """Ignores all effects, and attaches a fixed `monitoring` summary to every report."""

    subscription = None

    def __init__(self, monitoring):
        self._monitoring = monitoring

    def handle_effects(self, effects):
        pass

    def attach_summary(self, report):
        return report.model_copy(update={"monitoring": self._monitoring})
