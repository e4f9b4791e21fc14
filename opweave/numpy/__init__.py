"""NumPy's functions on generated code: the array API standard, and the everyday names beyond it.

Outside a graph each function runs at once. Under `jit`, or in a `dsl.graph`, it is traced.
"""

from math import e, inf, nan, pi

from ml_dtypes import bfloat16
from numpy import (
    bool,
    bool_,
    complex64,
    complex128,
    complexfloating,
    dtype,
    euler_gamma,
    float16,
    float32,
    float64,
    floating,
    inexact,
    int8,
    int16,
    int32,
    int64,
    integer,
    intp,
    issubdtype,
    newaxis,
    number,
    promote_types,
    s_,
    signedinteger,
    uint8,
    uint16,
    uint32,
    uint64,
    unsignedinteger,
)  # fmt: skip

from opweave.numpy import fft, linalg, random, special, subscripts
from opweave.numpy.arrays import API_VERSIONS as _VERSIONS
from opweave.numpy.arrays import FUNCTIONS as _FUNCTIONS
from opweave.numpy.arrays import ndarray
from opweave.numpy.control import *
from opweave.numpy.creation import *
from opweave.numpy.data_types import *
from opweave.numpy.data_types import NamespaceInfo as __array_namespace_info__
from opweave.numpy.elementwise import *
from opweave.numpy.indexing import *
from opweave.numpy.joining import *
from opweave.numpy.padding import *
from opweave.numpy.products import *
from opweave.numpy.reductions import *
from opweave.numpy.signals import *
from opweave.numpy.sorting import *
from opweave.numpy.special import i0, logsumexp
from opweave.numpy.statistics import *
from opweave.numpy.transforms import *
from opweave.numpy.views import *

__array_api_version__ = _VERSIONS[-1]

_FUNCTIONS.update(globals(), _getitem=subscripts.getitem, _at=subscripts.Places)  # type: ignore[arg-type]
