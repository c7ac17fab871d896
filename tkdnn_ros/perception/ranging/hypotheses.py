"""A mixture of Gaussians for each box, refined by one linear equation at a time."""

import numpy as np

from tkdnn_ros.perception.objects import Floats

_GATE = 3.0  # in standard deviations: this far above a lower bound, it is as likely to be met as not


class Hypotheses:
    """N x K Gaussians over S unknowns. The unknowns are the first axis, so that numpy's loops are long."""

    def __init__(self, mean: Floats, covariance: Floats, chance: Floats) -> None:
        """Starts from S x N x K means, S x S x N x K covariances and the K chances, and takes the arrays over."""
        self._mean, self._covariance = mean, covariance
        self._cost = np.zeros(mean.shape[1:]) - 2 * np.log(chance)

    def observe(self, row: Floats, value: Floats | float, variance: Floats, is_lower_bound: bool = False) -> None:
        """Learns that `row` times the unknowns is about `value`. Where either number is NaN, nothing is learnt.

        A lower bound is taken as met, unless the unknowns are clearly above it.
        """
        spread = np.einsum("ijnk,jnk->ink", self._covariance, row)
        error = value - np.einsum("ink,ink->nk", row, self._mean)
        total = np.einsum("ink,ink->nk", row, spread) + variance
        surprise = error * error / total
        is_unknown = np.isnan(surprise)
        error[is_unknown], surprise[is_unknown], total[is_unknown] = 0, 0, 1
        pull = shrink = ~is_unknown / total
        if is_lower_bound:
            either = -2 * np.logaddexp(surprise / -2, np.where(error < 0, _GATE**2 / -2, -np.inf))
            is_met = np.exp((either - surprise) / 2)
            pull, shrink, surprise = pull * is_met, pull * is_met * (1 - (1 - is_met) * surprise), either
        self._mean += spread * (pull * error)
        self._covariance -= (spread * shrink)[:, None] * spread
        self._cost += surprise + np.log(total)

    def merged(self) -> tuple[Floats, Floats]:
        """The N x S means and N x S x S covariances of the mixtures."""
        weights = np.exp((self._cost.min(axis=1, keepdims=True) - self._cost) / 2)
        weights /= weights.sum(axis=1, keepdims=True)
        mean = np.einsum("ink,nk->in", self._mean, weights)
        apart = self._mean - mean[..., None]
        return mean.T, np.einsum("ijnk,nk->nij", self._covariance + apart[:, None] * apart, weights)
