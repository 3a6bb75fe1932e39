"""The frontend for ONNX models."""

from opwire_shapes.readers.onnx.annotations import annotations_for
from opwire_shapes.readers.onnx.lower import lower_model
from opwire_shapes.readers.onnx.model import infer_model, labels_of, read_model

__all__ = ["annotations_for", "infer_model", "labels_of", "lower_model", "read_model"]
