"""A mixture of Gaussians for each box, refined by one linear equation at a time."""

import numpy as np

from tkdnn_ros.perception.objects import Floats

_DOUBT = 2.0  # in standard deviations


class Hypotheses:
    """N x K Gaussians over S unknowns. The unknowns are the first axis, so that numpy's loops are long."""

    def __init__(self, mean: Floats, covariance: Floats, count: int) -> None:
        """Starts `count` equal hypotheses from each of S x N means and S x S x N covariances."""
        self._mean = np.repeat(mean[..., None], count, axis=-1)
        self._covariance = np.repeat(covariance[..., None], count, axis=-1)
        self._cost = np.zeros(self._mean.shape[1:])

    def observe(self, row: Floats, value: Floats | float, variance: Floats, may_be_false: bool = False) -> None:
        """Learns that `row` times the unknowns is about `value`. Where either number is NaN, nothing is learnt.

        An equation that may be false counts the less, the more it contradicts what is known.
        """
        spread = np.einsum("ijnk,jnk->ink", self._covariance, row)
        error = value - np.einsum("ink,ink->nk", row, self._mean)
        total = np.einsum("ink,ink->nk", row, spread) + variance
        if may_be_false:
            total = np.maximum(total, (error / _DOUBT) ** 2)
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
