"""Batched linear algebra and FFT: only the leading dimensions split."""

from autoshard.ir.graph import Op
from autoshard.rules.registry import rule_for
from autoshard.rules.rule import Rule, over_leading

OF_MATRICES = (
    "cholesky",
    "cholesky_update",
    "eig",
    "eigh",
    "geqp3",
    "geqrf",
    "hessenberg",
    "householder_product",
    "lu",
    "ormqr",
    "qr",
    "schur",
    "svd",
    "symmetric_product",
    "triangular_solve",
    "tridiagonal",
)


@rule_for(*OF_MATRICES)
def _of_matrices(op: Op) -> Rule:
    return over_leading(op, len(op.inputs[0].shape) - 2)


@rule_for("lu_pivots_to_permutation", "tridiagonal_solve")
def _of_vectors(op: Op) -> Rule:
    return over_leading(op, len(op.inputs[0].shape) - 1)


@rule_for("fft")
def _fft(op: Op) -> Rule:
    return over_leading(op, len(op.inputs[0].shape) - len(op.params["fft_lengths"]))
