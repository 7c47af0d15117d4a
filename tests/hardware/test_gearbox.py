import numpy as np
import pytest
from amaranth.hdl import Const
from amaranth.lib import stream
from amaranth.sim import Simulator

from bitfold.hardware.circuit import Circuit
from bitfold.hardware.shell.gearbox import FramedStream, build_gearbox

FRAMES = 5


def simulate_gearbox(data, source_bytes, result_bytes, result_beats, valid_probability, ready_probability):
    """Return the result's bytes for each frame, and the number of cycles that they took."""
    circuit, random = Circuit({}), np.random.default_rng(1)
    # Amaranth's simulator cannot run the Verilog cell of a kept register.
    circuit.delay_in_flip_flops = circuit.delay
    source, result = (stream.Signature(8 * size).create() for size in (source_bytes, result_bytes))
    last = build_gearbox(
        circuit, FramedStream(source, data.shape[1] // source_bytes), FramedStream(result, result_beats), Const(0)
    )
    beats = [int.from_bytes(beat.tobytes(), "little") for beat in data.reshape(-1, source_bytes)]
    received, cycles = [], []

    async def run_testbench(ports):
        valid = False
        while len(received) < len(data) * result_beats:
            valid = bool(beats) and (valid or random.random() < valid_probability)
            ports.set(source.valid, valid)
            ports.set(source.payload, beats[0] if valid else -1)
            ports.set(result.ready, ready := random.random() < ready_probability)
            if ready and ports.get(result.valid):
                received.append(ports.get(result.payload).to_bytes(result_bytes, "little"))
                assert ports.get(last) == (len(received) % result_beats == 0)
            if valid and ports.get(source.ready):
                valid = False
                del beats[0]
            cycles.append(await ports.tick())
            assert len(cycles) < 10_000

    simulator = Simulator(circuit.module)
    simulator.add_clock(1e-8)
    simulator.add_testbench(run_testbench)
    simulator.run()
    return np.frombuffer(b"".join(received), np.uint8).reshape(len(data), -1), len(cycles)


@pytest.mark.parametrize(("valid_probability", "ready_probability"), [(1, 1), (0.3, 1), (1, 0.3), (0.5, 0.5)])
@pytest.mark.parametrize(
    ("word", "beat", "beats"),
    [(8, 1, 1), (8, 3, 25), (8, 8, 3), (16, 6, 8), (16, 2, 5), (8, 25, 3), (8, 24, 2), (8, 9, 1), (16, 49, 2)],
)
def test_gearbox_preserves_frame_bytes_in_both_directions(word, beat, beats, valid_probability, ready_probability):
    size, words = beat * beats, -(-beat * beats // word)
    padded = np.random.default_rng(0).integers(1, 256, (FRAMES, words * word), np.uint8)

    narrowed, input_cycles = simulate_gearbox(padded, word, beat, beats, valid_probability, ready_probability)
    widened, output_cycles = simulate_gearbox(padded[:, :size], beat, word, words, valid_probability, ready_probability)

    np.testing.assert_array_equal(narrowed, padded[:, :size])
    np.testing.assert_array_equal(widened, np.pad(padded[:, :size], [(0, 0), (0, words * word - size)]))
    if valid_probability == ready_probability == 1:
        assert input_cycles <= FRAMES * max(beats, words) + 1
        assert output_cycles <= FRAMES * (max(beats, words) + (size % word != 0 and beats > 1)) + 1
