"""The `ow` dialect: its types, its ops with their rules, and the values that trace them."""

from opweave.dialect import ops as ops
from opweave.dialect.text import declaration as declaration
