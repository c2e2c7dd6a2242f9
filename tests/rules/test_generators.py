import jax.numpy as jnp
import numpy as np

from autoshard.rules.generators import _flat_positions


def test_positions_in_an_array_of_more_than_four_billion_elements():
    whole, offsets, shape = (126, 16_384, 53_248), (124, 16_381, 53_244), (2, 3, 4)
    indices = [index + offset for index, offset in zip(np.indices(shape), offsets, strict=True)]
    words = _flat_positions([jnp.asarray(index, np.uint32) for index in indices], whole)
    high, low = (np.asarray(word, np.uint64) for word in words)
    np.testing.assert_array_equal(high << np.uint64(32) | low, np.ravel_multi_index(indices, whole))
