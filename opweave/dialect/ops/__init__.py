"""Every op, a folder for each family. `opweave.dsl.ops` is the public part.

A family imports only from those before it in this order: math, shape, control, reduce, indexing,
linalg, factorizations, nn, quantized, distributed, custom, and the spellings of PyTorch and ggml.
"""

from opweave.dialect.core.nodes import library
from opweave.dialect.core.patterns import splat_value as splat_value
from opweave.dialect.ops.control.callbacks import *
from opweave.dialect.ops.control.flow import *
from opweave.dialect.ops.control.regions import *
from opweave.dialect.ops.control.scan import *
from opweave.dialect.ops.custom.kernel_body import *
from opweave.dialect.ops.custom.kernels import *
from opweave.dialect.ops.distributed.collectives import *
from opweave.dialect.ops.distributed.mpi import *
from opweave.dialect.ops.factorizations.cholesky import *
from opweave.dialect.ops.factorizations.eigh import *
from opweave.dialect.ops.factorizations.lu import *
from opweave.dialect.ops.factorizations.qr import *
from opweave.dialect.ops.factorizations.svd import *
from opweave.dialect.ops.factorizations.systems import *
from opweave.dialect.ops.factorizations.triangular import *
from opweave.dialect.ops.ggml.backward import *
from opweave.dialect.ops.ggml.positions import *
from opweave.dialect.ops.ggml.recurrent_layers import *
from opweave.dialect.ops.indexing.buffers import *
from opweave.dialect.ops.indexing.gathers import *
from opweave.dialect.ops.indexing.patterns import *
from opweave.dialect.ops.indexing.reordering import *
from opweave.dialect.ops.indexing.scatters import *
from opweave.dialect.ops.indexing.sorting import *
from opweave.dialect.ops.indexing.subscripts import *
from opweave.dialect.ops.linalg.contractions import *
from opweave.dialect.ops.linalg.einsum import *
from opweave.dialect.ops.linalg.experts import *
from opweave.dialect.ops.linalg.fourier import *
from opweave.dialect.ops.linalg.fourier_rows import *
from opweave.dialect.ops.math.arithmetic import *
from opweave.dialect.ops.math.complex_functions import *
from opweave.dialect.ops.math.complex_numbers import *
from opweave.dialect.ops.math.elementary import *
from opweave.dialect.ops.math.formulas import *
from opweave.dialect.ops.math.logic import *
from opweave.dialect.ops.math.special import *
from opweave.dialect.ops.nn.activations import *
from opweave.dialect.ops.nn.attention import *
from opweave.dialect.ops.nn.convolutions import *
from opweave.dialect.ops.nn.losses import *
from opweave.dialect.ops.nn.normalization import *
from opweave.dialect.ops.nn.patches import *
from opweave.dialect.ops.nn.pooling import *
from opweave.dialect.ops.nn.randomness import *
from opweave.dialect.ops.nn.resizing import *
from opweave.dialect.ops.nn.rotary import *
from opweave.dialect.ops.nn.transformer import *
from opweave.dialect.ops.pytorch.aliases import *
from opweave.dialect.ops.pytorch.constructors import *
from opweave.dialect.ops.pytorch.interpolation import *
from opweave.dialect.ops.pytorch.pooling import *
from opweave.dialect.ops.quantized.products import *
from opweave.dialect.ops.reduce.conditions import *
from opweave.dialect.ops.reduce.reductions import *
from opweave.dialect.ops.reduce.scans import *
from opweave.dialect.ops.reduce.sliding_windows import *
from opweave.dialect.ops.shape.checks import *
from opweave.dialect.ops.shape.creation import *
from opweave.dialect.ops.shape.joining import *
from opweave.dialect.ops.shape.literals import *
from opweave.dialect.ops.shape.ranges import *
from opweave.dialect.ops.shape.slicing import *
from opweave.dialect.ops.shape.views import *

vars(library).update(globals())
