"""The operators that ONNX nodes are lowered to. Each module holds all the facts of one operator or family.

A new module enters its rules in the table with `@imports`, and needs no mention here.
"""

import importlib
import pkgutil

from vere_spec.operators.activation import Activation, Curve, Lines
from vere_spec.operators.arithmetic import Add, Scale
from vere_spec.operators.base import Affine, Node, Operator, Slot, Weighted
from vere_spec.operators.layers import Conv, Dense
from vere_spec.operators.layout import Select
from vere_spec.operators.pooling import Max
from vere_spec.operators.product import Product
from vere_spec.operators.relu import Relu
from vere_spec.operators.sigmoid import Sigmoid, Tanh
from vere_spec.operators.softmax import Softmax
from vere_spec.operators.table import RULES, Unsupported

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
