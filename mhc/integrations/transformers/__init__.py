"""Our layers in transformers' models.

Importing this registers the experts implementations "mhc" and "mhc_int8", and lets `from_pretrained` rebuild
the connections of a model that was saved after `add_hyper_connections`.
"""

from mhc.integrations.transformers import experts, loading, versions
from mhc.integrations.transformers.deepseek_v4 import fuse_hyper_connections
from mhc.integrations.transformers.retrofit import add_hyper_connections

__all__ = ["add_hyper_connections", "fuse_hyper_connections"]

versions.check()
experts.register()
loading.register()
