"""Our layers in transformers' models.

Importing this registers our experts implementations, and lets `from_pretrained` rebuild a model that was saved
after `add_hyper_connections` or `upcycle_model`.
"""

from mhc.integrations.transformers import private, versions

versions.check()
private.check()

from mhc.integrations.transformers import experts, loading  # noqa: E402 (these need what has just been checked)
from mhc.integrations.transformers.balancing import BalanceCallback  # noqa: E402
from mhc.integrations.transformers.patch import patch_model  # noqa: E402
from mhc.integrations.transformers.retrofit import add_hyper_connections  # noqa: E402
from mhc.integrations.transformers.stock_connections import fuse_hyper_connections  # noqa: E402
from mhc.integrations.transformers.upcycled import upcycle_model  # noqa: E402

__all__ = ["BalanceCallback", "add_hyper_connections", "fuse_hyper_connections", "patch_model", "upcycle_model"]

experts.register()
loading.register()
