"""TFRecord files, whoever wrote them: compression, scanning and the two readers."""
