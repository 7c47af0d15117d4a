"""Calibrates and exports Brevitas modules, with Brevitas's own exporters."""

import warnings

import torch
from brevitas import export


def calibrate_module(create_module, shapes):
    torch.manual_seed(0)
    module = create_module()
    with torch.no_grad():
        for _ in range(10):
            module(*(torch.rand(8, *shape) * 2 - 1 for shape in shapes))
    return module.eval()


def export_module(module, shapes, path, exporter=export.export_qonnx, *, dynamo=False, symbolic=False):
    names, options = [f"x{index}" for index in range(len(shapes))], {}
    if symbolic and dynamo:
        options["dynamic_shapes"] = [{0: torch.export.Dim.DYNAMIC} for _ in shapes]
    elif symbolic:
        options["dynamic_axes"] = {name: {0: "batch"} for name in names}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        arguments = tuple(torch.zeros(2, *shape) for shape in shapes)
        exporter(module, args=arguments, export_path=str(path), dynamo=dynamo, input_names=names, **options)
    return path
