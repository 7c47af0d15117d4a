"""Exports a Brevitas module to QONNX from the observed behaviour of its quantizers.

Brevitas's exporter describes a quantizer by its settings, and loses whatever QONNX's nodes have no attribute for. Here
each quantizer is measured instead:

1. recording.py runs the module once, and records each call of a quantizer.
2. quantizer_nodes.py finds QONNX nodes that give exactly the recorded weights, or the same step function.
3. tracing.py exports the module with a placeholder for each call, and substitutes those nodes.
"""
