"""The machinery of streamlining, from float operations to integer nodes and thresholds, and the FINN-ONNX export.

Float arithmetic is never reordered. It is deferred in a chain until a quantizer turns it into thresholds, a sum
factors its scale out, or the host runs it. The rule for each operation is in `bitfold.frontend.operators`.
"""
