"""A pytest plug-in that puts our einsum in the place of NumPy's."""

import numpy as np

import tensorserve

NUMPYS = np.einsum
REFUSED = [np.dtype(each) for each in (object, np.longdouble, np.clongdouble)]


def einsum(*arguments, **keywords):
    """Calls in the types that we refuse stay NumPy's."""
    if any(isinstance(x, np.ndarray | np.generic) and x.dtype in REFUSED for x in arguments):
        return NUMPYS(*arguments, **keywords)
    return tensorserve.einsum(*arguments, **keywords)


np.einsum = einsum
