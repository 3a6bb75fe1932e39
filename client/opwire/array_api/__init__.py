"""The Python array API standard, version 2025.12, over `opwire.Array`.

import opwire.array_api as xp

x = xp.asarray([[2.0, 1.0], [1.0, 3.0]])
float(xp.linalg.det(x))
"""

from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi

from opwire.array_api import fft as fft
from opwire.array_api import linalg as linalg
from opwire.array_api._creation import *  # noqa: F403
from opwire.array_api._dtypes import *  # noqa: F403
from opwire.array_api._elementwise import *  # noqa: F403
from opwire.array_api._info import __array_namespace_info__ as __array_namespace_info__
from opwire.array_api._manipulation import *  # noqa: F403
from opwire.array_api._products import *  # noqa: F403
from opwire.array_api._searching import *  # noqa: F403
from opwire.array_api._statistics import *  # noqa: F403

__array_api_version__ = "2025.12"
newaxis = None
