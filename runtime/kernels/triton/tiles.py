"""The inner loop of every matmul on tensor cores: a tile of weights, floats or codes, times a tile of activations.

The weights are the left operand, whose side of a tile is the long one. `w_rows` are rows of weights, and `rows` are
rows of activations.
"""

import triton
import triton.language as tl

from runtime.kernels.interface import Matrix
from runtime.kernels.triton.codes import FP4_INPUTS, fp4_plane, fp8_values, minus_zero, scaling_at
from runtime.kernels.triton.gpu import IS_INTERPRETED


def steps_of(matrix: Matrix, inputs: int, longest: int) -> tuple[int, int]:
    """How many steps a row of weights takes, and the inputs in each."""
    if matrix.scaling is None:
        step = min(longest, max(16, triton.next_power_of_2(inputs)))
        return triton.cdiv(inputs, step), step
    step = min(longest, matrix.scaling.format.alignment)
    return matrix.scaling.format.padded(inputs) // step, step


@triton.jit
def weight_rows_of(
    program: tl.tensor, OUTPUTS: tl.constexpr, BLOCK_N: tl.constexpr, GATE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of weights for a program's BLOCK_N outputs, [w_rows, 1], and which of them exist.

    A gated output has two, which are adjacent in the result. The last output's rows stand in for those that do not
    exist, so loads need no mask.
    """
    HALVES: tl.constexpr = 2 if GATE else 1
    numbers = tl.arange(0, BLOCK_N * HALVES)[:, None]
    outputs = program.to(tl.int64) * BLOCK_N + numbers // HALVES
    return numbers % HALVES * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1), outputs < OUTPUTS


@triton.jit
def gate_and_up(y: tl.tensor, GATE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Splits [w_rows, rows] into the gate's and the up projection's [outputs, rows]. Without a gate, both are `y`."""
    up = y
    if GATE:
        y, up = y.reshape(y.shape[0] // 2, 2, y.shape[1]).permute(0, 2, 1).split()
    return y, up


@triton.jit
def _load_inputs(
    at: tl.tensor, live: tl.tensor, inputs: tl.tensor, INPUTS: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """Loads one step's inputs. Only if the last step is short (RAGGED) is each input compared with the row's length."""
    if RAGGED:
        live &= inputs < INPUTS
    values = tl.load(at, mask=live, other=0.0)
    if IS_INTERPRETED and values.dtype == tl.bfloat16:
        values = values.to(tl.float32)
    return values


@triton.jit
def multiply_tile(
    x_rows: tl.tensor,  # [1, rows] where each row of activations starts
    live_rows: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,  # None, unless the weights are codes
    zeros: tl.tensor,  # None, unless the codes are integers
    factors: tl.tensor,  # None, unless the codes are FP4
    w_rows: tl.tensor,  # [w_rows, 1]
    first_step: tl.tensor,
    end_step: tl.tensor,
    STEP: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Multiplies over steps [first_step, end_step) of STEP inputs each, and gives float32 [w_rows, rows].

    A step of codes lies within one group, or is one block of FP4.
    """
    y = tl.zeros([w_rows.shape[0], x_rows.shape[1]], tl.float32)
    if scales is None:
        RAGGED: tl.constexpr = INPUTS % STEP != 0
        places = tl.arange(0, STEP)
        x_at = x_rows + places[:, None]
        weights_at = weights + w_rows * INPUTS + places[None, :]
        for step in range(first_step, end_step):
            first = step * STEP
            values = _load_inputs(x_at + first, live_rows, first + places[:, None], INPUTS, RAGGED)
            floats = _load_inputs(weights_at + first, w_rows >= 0, first + places[None, :], INPUTS, RAGGED)
            y = tl.dot(floats, values, y, input_precision="ieee")
    elif factors is not None:
        tl.static_assert(STEP == FP4_INPUTS)
        BLOCKS: tl.constexpr = (INPUTS + STEP - 1) // STEP
        places = tl.arange(0, STEP // 2)
        factor = tl.load(factors + w_rows)
        for step in range(first_step, end_step):
            blocks = w_rows * BLOCKS + step
            packed = tl.load(weights + blocks * (STEP // 2) + places[None, :])
            unscaled = tl.zeros_like(y)
            for plane in tl.static_range(2):
                inputs = step * STEP + plane * (STEP // 2) + places[:, None]
                values = _load_inputs(x_rows + inputs, live_rows, inputs, INPUTS, INPUTS % STEP != 0)
                floats = fp4_plane(packed, scales + blocks * (STEP // GROUP), w_rows >= 0, plane, GROUP)
                unscaled = tl.dot(floats.to(values.dtype), values, unscaled, input_precision="ieee")
            y += unscaled * factor  # Scaling in each step avoids triton#9433, as it does below.
    else:
        PADDED: tl.constexpr = INPUTS % GROUP != 0
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        GROUP_BYTES: tl.constexpr = GROUP * BITS // 8
        STEP_BYTES: tl.constexpr = STEP * BITS // 8
        places = tl.arange(0, STEP_BYTES)
        x_at = x_rows + places[:, None]
        weights_at = weights + w_rows * (GROUPS * GROUP_BYTES) + places[None, :]
        scales_at = scales + w_rows * GROUPS
        if zeros is not None:
            zeros_at = zeros + w_rows * GROUPS
        for step in range(first_step, end_step):
            group = step // (GROUP // STEP)
            first = group * GROUP + step % (GROUP // STEP) * STEP_BYTES
            packed = tl.load(weights_at + step * STEP_BYTES)
            if zeros is None:
                scale = tl.load(scales_at + group)
            else:
                scale, zero = scaling_at(scales_at + group, zeros_at + group, True, BITS)
            values = _load_inputs(x_at + first, live_rows, first + places[:, None], INPUTS, PADDED)
            if zeros is None:
                low = fp8_values(packed, values.dtype)
            else:
                low, high = minus_zero(packed, zero, BITS, values.dtype)
            unscaled = tl.dot(low, values, input_precision="ieee")
            if BITS == 4:
                first += GROUP_BYTES
                values = _load_inputs(x_at + first, live_rows, first + places[:, None], INPUTS, PADDED)
                unscaled = tl.dot(high, values, unscaled, input_precision="ieee")
            # Scaling the dot's result makes Hopper wait for it. Without that wait, the next step's codes would be
            # unpacked into registers that the tensor cores are still reading (triton#9433).
            y += unscaled * scale
    return y
