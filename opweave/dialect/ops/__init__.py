"""Every op, a file per family. `opweave.dsl.ops` is the public part.

Families reach each other through this package (`ops.sum`), at call time.
"""

from opweave.dialect.ops.activations import *
from opweave.dialect.ops.arithmetic import *
from opweave.dialect.ops.attend import *
from opweave.dialect.ops.backward import *
from opweave.dialect.ops.buffers import *
from opweave.dialect.ops.checks import *
from opweave.dialect.ops.collectives import *
from opweave.dialect.ops.contractions import *
from opweave.dialect.ops.control import *
from opweave.dialect.ops.convolutions import *
from opweave.dialect.ops.creation import *
from opweave.dialect.ops.elementary import *
from opweave.dialect.ops.fills import *
from opweave.dialect.ops.gathers import *
from opweave.dialect.ops.host import *
from opweave.dialect.ops.indexing import *
from opweave.dialect.ops.interpolation import *
from opweave.dialect.ops.joining import *
from opweave.dialect.ops.kernel_body import *
from opweave.dialect.ops.kernels import *
from opweave.dialect.ops.logic import *
from opweave.dialect.ops.losses import *
from opweave.dialect.ops.normalization import *
from opweave.dialect.ops.panels import *
from opweave.dialect.ops.patches import *
from opweave.dialect.ops.patterns import *
from opweave.dialect.ops.pointwise import *
from opweave.dialect.ops.pooling import *
from opweave.dialect.ops.pooling_nd import *
from opweave.dialect.ops.positions import *
from opweave.dialect.ops.products import *
from opweave.dialect.ops.quantized import *
from opweave.dialect.ops.randomness import *
from opweave.dialect.ops.ranking import *
from opweave.dialect.ops.ranks import *
from opweave.dialect.ops.recurrences import *
from opweave.dialect.ops.reductions import *
from opweave.dialect.ops.regions import *
from opweave.dialect.ops.reordering import *
from opweave.dialect.ops.resampling import *
from opweave.dialect.ops.rotary import *
from opweave.dialect.ops.routing import *
from opweave.dialect.ops.scanning import *
from opweave.dialect.ops.scatters import *
from opweave.dialect.ops.slicing import *
from opweave.dialect.ops.sorting import *
from opweave.dialect.ops.special import *
from opweave.dialect.ops.spectral import *
from opweave.dialect.ops.synonyms import *
from opweave.dialect.ops.transformer import *
from opweave.dialect.ops.views import *
from opweave.dialect.ops.windowing import *
