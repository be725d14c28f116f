"""The one mechanism by which objects save their state to a checkpoint and restore it."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar

type CheckpointLayout = str | Sequence[CheckpointLayout] | Mapping[str, CheckpointLayout]
"""An attribute name, a list of layouts, or a mapping from stored keys to layouts."""


class Checkpointable:
    """An object whose stored state is declared by `checkpoint_layout`.

    The state has the shape of the layout, with each attribute name replaced by its value. The layout is therefore
    part of the stored format: attributes can be renamed, but keys and positions can't change. A dataclass without a
    layout stores each field under its own name.

    An attribute that is itself Checkpointable is stored by its state and restored in place. Any other value must be
    accepted by `pack_state`, and must not be modified in place afterwards; a property can convert or copy it.

    >>> class Mean(Checkpointable):
    ...     checkpoint_layout = {"rows": "row_count", "sums": ["total", "weight"]}
    ...     row_count, total, weight = 0, 0.0, 0.0
    >>> mean = Mean()
    >>> mean.set_state({"rows": 2, "sums": [7.0, 1.5]})
    >>> mean.row_count, mean.get_state()
    (2, {'rows': 2, 'sums': [7.0, 1.5]})
    """

    checkpoint_layout: ClassVar[CheckpointLayout | None] = None

    def get_state(self) -> Any:
        """Return the values of the attributes, in the shape of the layout."""
        return self._read_attributes(self._get_layout())

    def set_state(self, state: Any) -> None:
        """Assign the attributes from a result of `get_state`. An attribute whose key is absent keeps its value."""
        self._write_attributes(self._get_layout(), state)

    def _get_layout(self) -> CheckpointLayout:
        return self.checkpoint_layout or {field.name: field.name for field in fields(self)}  # type: ignore[arg-type]

    def _read_attributes(self, layout: CheckpointLayout) -> Any:
        if isinstance(layout, str):
            value = getattr(self, layout)
            return value.get_state() if isinstance(value, Checkpointable) else value
        if isinstance(layout, Mapping):
            return {key: self._read_attributes(child) for key, child in layout.items()}
        return [self._read_attributes(child) for child in layout]

    def _write_attributes(self, layout: CheckpointLayout, state: Any) -> None:
        if isinstance(layout, str):
            if isinstance(value := getattr(self, layout, None), Checkpointable):
                value.set_state(state)
            else:
                setattr(self, layout, state)
        elif isinstance(layout, Mapping):
            for key, child in layout.items():
                if key in state:
                    self._write_attributes(child, state[key])
        else:
            for child, child_state in zip(layout, state, strict=True):
                self._write_attributes(child, child_state)


def checkpoint_components(components: Mapping[str, Checkpointable]) -> dict[str, Any]:
    """Return the states of `components` with one `NAME.KEY` entry per key, so unchanged entries need no write."""
    return {
        f"{name}.{key}": value for name, component in components.items() for key, value in component.get_state().items()
    }


def restore_components(components: Mapping[str, Checkpointable], state: Mapping[str, Any]) -> None:
    """Restore each of `components` from its entries in a result of `checkpoint_components`."""
    for name, component in components.items():
        prefix = f"{name}."
        component.set_state({key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)})
