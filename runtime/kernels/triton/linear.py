"""The variants of `Kernels.linear`: Triton's matmuls, which fuse what surrounds them, and cuBLAS's."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.kernels.cases import LinearCase
from runtime.kernels.interface import Gate, Kernels, Matrix, Norm, Numerics, Variant
from runtime.kernels.triton import fp8, fused, matmul, tile_matmul
from runtime.kernels.triton.codes import dequantised, in_order_of
from runtime.kernels.triton.gpu import Gpu


def _destination(x: Tensor, matrix: Matrix, gate: Gate | None, add_to: Tensor | None, float_out: bool) -> Tensor:
    if add_to is not None:
        return add_to
    return x.new_empty(len(x), matrix.outputs // (2 if gate else 1), dtype=torch.float32 if float_out else x.dtype)


class _Matmuls:
    """Each public method takes the arguments of `Kernels.linear`."""

    def __init__(self, kernels: Kernels, gpu: Gpu) -> None:
        self._kernels = kernels
        self._gpu = gpu

    def _inputs(self, x: Tensor, matrix: Matrix, norm: Norm | None) -> Tensor:
        return in_order_of(matrix, self._kernels.rms_norm(x, norm) if norm else x, self._gpu)

    def _epilogue(self, y: Tensor, scale: float, gate: Gate | None, add_to: Tensor | None) -> Tensor:
        y = y if scale == 1 else y.mul_(scale)
        y = fused.gate_halves(y, gate, self._gpu) if gate else y
        return y if add_to is None else add_to.add_(y)

    def one_row(
        self,
        launch: matmul.Launch,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None,
        gate: Gate | None,
        add_to: Tensor | None,
        float_out: bool,
    ) -> Tensor:
        if matrix.scaling and matrix.scaling.order is not None:
            x, norm = self._inputs(x, matrix, norm), None
        out = _destination(x, matrix, gate, add_to, float_out)
        matmul.row_matmul(out, x, matrix, norm, gate, add_to is not None, self._gpu, launch)
        return out

    def tiles(
        self,
        launch: tile_matmul.Launch,
        x: Tensor,
        matrix: Matrix,
        norm: Norm | None,
        gate: Gate | None,
        add_to: Tensor | None,
        float_out: bool,
    ) -> Tensor:
        x = self._inputs(x, matrix, norm)
        out = _destination(x, matrix, gate, add_to, float_out)
        tile_matmul.tile_matmul(out, x, matrix, gate, add_to is not None, self._gpu, launch)
        return out

    def cublas(
        self, x: Tensor, matrix: Matrix, norm: Norm | None, gate: Gate | None, add_to: Tensor | None, float_out: bool
    ) -> Tensor:
        x = self._inputs(x, matrix, norm)
        if matrix.scaling:
            matrix = dequantised(matrix, x.shape[1])
        if add_to is not None and matrix.bias is None and not gate:
            return add_to.addmm_(x, matrix.weights.T, alpha=matrix.scale)
        if float_out and x.is_cuda and x.dtype != torch.float32 and matrix.bias is None:
            y = torch.mm(x, matrix.weights.T, out_dtype=torch.float32)  # Logits are never rounded to 16 bits.
        else:
            y = F.linear(x, matrix.weights, matrix.bias).to(torch.float32 if float_out else x.dtype)
        return self._epilogue(y, matrix.scale, gate, add_to)

    def in_fp8(
        self, x: Tensor, matrix: Matrix, norm: Norm | None, gate: Gate | None, add_to: Tensor | None, float_out: bool
    ) -> Tensor:
        y = fp8.scaled_matmul(self._inputs(x, matrix, norm), matrix, self._gpu)
        return self._epilogue(y if matrix.bias is None else y.add_(matrix.bias), matrix.scale, gate, add_to)


def _most_rows_in_triton(case: LinearCase) -> int:
    """The most rows at which Triton's matmul is likely to beat cuBLAS's, and so comes first."""
    if case.matrix.format:
        return 16 if case.dtype == torch.float32 else 256
    return 1 if case.dtype == torch.float32 else 16  # Dots of float32 do not run on tensor cores.


def variants(case: LinearCase, kernels: Kernels, gpu: Gpu, numerics: Numerics) -> list[Variant]:
    """cuBLAS chooses its order of summing by the number of rows, so `batch_invariant` leaves only the tile matmul."""
    matmuls = _Matmuls(kernels, gpu)
    tile_launches = tile_matmul.launches_for(case, gpu, numerics.batch_invariant)
    tiles = [Variant(f"tile matmul: {launch}", partial(matmuls.tiles, launch)) for launch in tile_launches]
    if numerics.batch_invariant:
        return tiles
    row_launches = matmul.launches_for(case) if case.rows == 1 else []
    rows = [Variant(f"row matmul: {launch}", partial(matmuls.one_row, launch)) for launch in row_launches]
    if case.matrix.format and case.float_out:  # A dequantised LM head would need gigabytes.
        return [*rows, *tiles]
    cublas = Variant("cuBLAS", matmuls.cublas)
    if case.rows <= _most_rows_in_triton(case):
        return [*rows, *tiles, cublas]
    outputs, format = case.matrix.outputs, case.matrix.format
    capability = gpu.generation, gpu.minor
    if numerics.fp8_activations and format and fp8.can_multiply(format, outputs, case.dtype, capability):
        return [Variant("FP8 cuBLAS", matmuls.in_fp8, rounds_to_fp8=True), cublas]
    return [cublas, *tiles]
