"""Firth's penalty for the logit: ½ log det I, where I = X′WX is the information."""

from dataclasses import replace

import numpy as np

from mlreg._typing import Floats
from mlreg.compute.blocks import Block
from mlreg.estimation.linalg import factorize_cholesky
from mlreg.estimation.problem import (
    InformationType,
    Point,
    Problem,
    compute_row_derivatives,
    evaluate_objective,
)

#: The exact Hessian requires n·k³ operations. Above this count, it is approximated.
_MAX_EXACT_OPERATIONS = 3e8


def add_firth_penalty(
    problem: Problem, point: Point, information_type: InformationType
) -> Point:
    """Add the penalty, whose gradient is X′h(½ − p) for leverages h, to `point`.

    The expected information of the result is X′W(1 + h)X, whose inverse is the
    covariance that ``logistf`` reports. It is also the approximate Hessian.
    """
    if information_type not in (InformationType.OBSERVED, InformationType.EXPECTED):
        point = evaluate_objective(replace(problem, penalty=None), point.params)
    if (factor := factorize_cholesky(point.information)) is None:
        return point._replace(value=-np.inf)
    params, inverse_factor = point.params, factor.invert_factor()
    inverse, column_count = inverse_factor @ inverse_factor.T, len(inverse_factor)
    is_exact = (
        information_type is not InformationType.EXPECTED
        and len(problem.rows) * column_count**3 < _MAX_EXACT_OPERATIONS
    )

    def sum_block(block: Block) -> tuple[Floats, Floats, Floats | None]:
        (design,) = block.designs
        terms = compute_row_derivatives(problem, params, block, InformationType.NONE)
        p = problem.likelihood.mean(*problem.compute_predictors(params, block))
        assert terms.information is not None and p is not None  # noqa: PT018
        weights = block.apply_weights(terms.information[0, 0])
        leverage = weights * design.compute_bilinear_form(inverse, design)
        gradient = design.transpose_dot(leverage * (0.5 - p))
        if not is_exact:
            return gradient, design.compute_gram(leverage * p * (1 - p)), None
        # The third derivatives of the log-likelihood, in orthonormal columns.
        columns = design.dot(inverse_factor.T) + np.zeros(len(block))
        multipliers = weights * (1 - 2 * p)
        tensor = np.array([(columns * (multipliers * z)) @ columns.T for z in columns])
        return gradient, design.compute_gram(leverage * (3 * p * (1 - p) - 0.5)), tensor

    gradient, information, third_derivatives = problem.rows.map_reduce(sum_block)
    if third_derivatives is not None:
        shape = column_count * column_count, column_count
        unfolded = third_derivatives.reshape(shape) @ factor.upper
        information += unfolded.T @ unfolded / 2
    value = point.value + float(np.log(factor.upper.diagonal()).sum())
    information = point.information + information
    return Point(params, value, point.gradient + gradient, information)
