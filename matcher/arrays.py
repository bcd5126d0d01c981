"""Type aliases for numpy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Single precision. The stubs cannot tell that arithmetic with Python numbers keeps it so.
FloatArray = NDArray[np.floating[Any]]
DoubleArray = NDArray[np.float64]
IndexArray = NDArray[np.int32]
BoolArray = NDArray[np.bool_]
PixelArray = NDArray[np.uint8]
IntensityArray = NDArray[np.uint16]
# Points of an image are complex numbers, column + row * 1j, so that a similarity transform is
# a multiplication and an addition.
ComplexPoints = NDArray[np.complexfloating]
