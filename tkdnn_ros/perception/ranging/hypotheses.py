"""A mixture of Gaussians for each box, refined by one linear equation at a time."""

import numpy as np

from tkdnn_ros.perception.objects import Floats

_DOUBT = 1.5  # in standard deviations


class Hypotheses:
    """N x K Gaussians over S unknowns. The unknowns are the first axis, so that numpy's loops are long."""

    def __init__(self, mean: Floats, covariance: Floats, chance: Floats) -> None:
        """Starts from S x N x K means, S x S x N x K covariances and the K chances, and takes the arrays over."""
        self._mean, self._covariance = mean, covariance
        self._cost = np.zeros(mean.shape[1:]) - 2 * np.log(chance)

    def observe(self, row: Floats, value: Floats | float, variance: Floats, is_lower_bound: bool = False) -> None:
        """Learns that `row` times the unknowns is about `value`. Where either number is NaN, nothing is learnt.

        A lower bound is usually met exactly, but counts the less, the further above it the unknowns are.
        """
        spread = np.einsum("ijnk,jnk->ink", self._covariance, row)
        error = value - np.einsum("ink,ink->nk", row, self._mean)
        total = np.einsum("ink,ink->nk", row, spread) + variance
        if is_lower_bound:
            total = np.maximum(total, (np.minimum(error, 0) / _DOUBT) ** 2)
        is_known = np.isfinite(error + total)
        error, total = np.where(is_known, error, 0), np.where(is_known, total, 1)
        gain = spread * (is_known / total)
        self._mean += gain * error
        self._covariance -= gain[:, None] * spread
        self._cost += error**2 / total + np.log(total)

    def merged(self) -> tuple[Floats, Floats]:
        """The N x S means and N x S x S covariances of the mixtures."""
        weights = np.exp((self._cost.min(axis=1, keepdims=True) - self._cost) / 2)
        weights /= weights.sum(axis=1, keepdims=True)
        mean = np.einsum("ink,nk->in", self._mean, weights)
        apart = self._mean - mean[..., None]
        return mean.T, np.einsum("ijnk,nk->nij", self._covariance + apart[:, None] * apart, weights)
