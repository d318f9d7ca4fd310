"""Gives each `confluent.type.Decimal` its number, from the value and the scale that the kernel has read."""

from dataclasses import replace

import numpy as np

from headrace.decode.decimals import scaled_decimals
from headrace.decode.protobuf.nodes import DECIMAL_PARTS, MessageNode
from headrace.features.batch import Batch, Layout
from headrace.features.feature import DType, FeatureSet

_PART_DTYPES = (DType.BYTES, DType.INT64)


class DecimalNumbers:
    def __init__(self, root: MessageNode, layout: Layout) -> None:
        self._selected = layout
        self._slots: list[list[int]] = []
        """Of each selected number, its unscaled value and its scale."""
        features = list(layout.features)
        for node in root.decimals():
            assert node.inner and node.decimal
            if (slot := layout.slot_by_source.get(node.decimal.source)) is None:
                continue
            self._slots.append([slot])
            for number, dtype in zip(DECIMAL_PARTS, _PART_DTYPES, strict=True):
                source = node.inner.path.qualify(node.inner.type.fields[number].name)
                self._slots[-1].append(layout.slot_by_source.get(source, len(features)))
                if source not in layout.slot_by_source:
                    name = f"{source}, for its number"  # An override may have taken the plain name.
                    features.append(replace(features[slot], name=name, source=source, dtype=dtype))
        self.layout = Layout(FeatureSet(features)) if len(features) > len(layout.features) else layout
        """What the kernel must read. It also has the parts that are not selected."""
        self._names = self.layout.features.names

    def fill(self, batch: Batch) -> Batch:
        """Take a batch of `layout`, and return one of the selected features."""
        for slots in self._slots:
            number, unscaled, scale = (self._names[slot] for slot in slots)
            scales = batch.cells(scale).astype(np.int64)
            batch.assign({number: scaled_decimals(batch.heap, batch.cells(unscaled), scales)})
        return batch if self.layout is self._selected else batch.select(self._selected)
