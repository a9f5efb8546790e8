"""Every op, by family, in one namespace for the rules of the other layers. The public names are in the parent."""

# ruff: noqa: F403
from mil_lower.graph.ops.activations import *
from mil_lower.graph.ops.butterfly import *
from mil_lower.graph.ops.complex_numbers import *
from mil_lower.graph.ops.control import *
from mil_lower.graph.ops.convolution import *
from mil_lower.graph.ops.elementwise import *
from mil_lower.graph.ops.fourier import *
from mil_lower.graph.ops.framing import *
from mil_lower.graph.ops.indexing import *
from mil_lower.graph.ops.linalg import *
from mil_lower.graph.ops.normalization import *
from mil_lower.graph.ops.padding import *
from mil_lower.graph.ops.pooling import *
from mil_lower.graph.ops.reductions import *
from mil_lower.graph.ops.rotary import *
from mil_lower.graph.ops.shapes import *
from mil_lower.graph.ops.short_time import *
