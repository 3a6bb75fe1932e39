"""Run tensor ops on another machine's CPU or GPU, and ask for their symbolic shapes.

import numpy as np, opwire as ow

with ow.connect() as client:
    np.asarray(ow.lerp([0.0, 10.0], [10.0, 20.0], 0.5))
    client.infer("swiglu", [ow.Spec(["B", "H"], "float32")])
"""

from opwire import _numpy as _numpy
from opwire import aio as aio
from opwire import random as random
from opwire._array.array import Array as Array
from opwire._array.array import asarray as asarray
from opwire._array.array import call as call
from opwire._array.array import evaluate as evaluate
from opwire._array.array import fetch as fetch
from opwire._array.array import from_dlpack as from_dlpack
from opwire._array.checkpoints import load as load
from opwire._array.checkpoints import save as save
from opwire._array.creation import *  # noqa: F403
from opwire._array.functions import *  # noqa: F403
from opwire._client.client import Client as Client
from opwire._client.client import connect as connect
from opwire._client.model import Model as Model
from opwire._session.profiling import Profile as Profile
from opwire._session.profiling import profile as profile
from opwire._transforms.capture import capture as capture
from opwire._transforms.grad import grad as grad
from opwire._transforms.grad import value_and_grad as value_and_grad
from opwire._transforms.grad import vjp as vjp
from opwire._transforms.jit.cache import jit as jit
from opwire_ops.errors import BadAxis as BadAxis
from opwire_ops.errors import BadDtype as BadDtype
from opwire_ops.errors import BadIndex as BadIndex
from opwire_ops.errors import CannotInfer as CannotInfer
from opwire_ops.errors import DataLoss as DataLoss
from opwire_ops.errors import DeadlineExceeded as DeadlineExceeded
from opwire_ops.errors import Error as Error
from opwire_ops.errors import InvalidArgument as InvalidArgument
from opwire_ops.errors import LinAlgError as LinAlgError
from opwire_ops.errors import NoGradient as NoGradient
from opwire_ops.errors import Overflow as Overflow
from opwire_ops.errors import ResourceExhausted as ResourceExhausted
from opwire_ops.errors import ShapeError as ShapeError
from opwire_ops.errors import Unauthenticated as Unauthenticated
from opwire_ops.errors import Unavailable as Unavailable
from opwire_ops.graph import Graph as Graph
from opwire_ops.graph import Node as Node
from opwire_ops.inference import Answer as Answer
from opwire_ops.inference import Constraint as Constraint
from opwire_ops.inference import Inference as Inference
from opwire_ops.inference import Memory as Memory
from opwire_ops.inference import Rule as Rule
from opwire_ops.inference import Symbol as Symbol
from opwire_ops.spec import Spec as Spec
from opwire_ops.symbolic import Expr as Expr
from opwire_ops.version import VERSION as _VERSION

__version__ = _VERSION
