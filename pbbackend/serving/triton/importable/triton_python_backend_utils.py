"""The name under which a model.py imports pb_utils."""

import sys

from pbbackend.serving.triton import pb_utils

sys.modules[__name__] = pb_utils
