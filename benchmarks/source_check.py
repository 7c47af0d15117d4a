"""CPU time of the first check, and of one frame in the golden model and in qonnx's `execute_onnx`.

Usage: OMP_NUM_THREADS=1 python benchmarks/source_check.py MODEL.onnx...
"""

import sys
from functools import partial
from time import process_time
from timeit import timeit

from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx

from bitfold.frontend import Golden, check_source, generate_stimuli, load_source

FRAME_COUNT = 200
measure_seconds = partial(timeit, timer=process_time, number=1)


def report_times(path: str) -> None:
    source = load_source(path)
    golden, inputs = Golden(source), generate_stimuli(source, FRAME_COUNT, seed=0)
    reference = golden.compute_reference([batch[:4] for batch in inputs])
    golden.run(reference.inputs)  # creates its session
    model, frame = (
        ModelWrapper(source.model),
        {x.name: batch[:1] for x, batch in zip(source.inputs, inputs, strict=True)},
    )
    print(
        f"{path}: first check {measure_seconds(lambda: check_source(source, reference)):.2f} s; "
        f"one frame {measure_seconds(lambda: golden.run(inputs)) / FRAME_COUNT * 1000:.2f} ms in the golden model, "
        f"{measure_seconds(lambda: execute_onnx(model, frame), number=3) / 3 * 1000:.0f} ms in qonnx"
    )


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        report_times(argument)
