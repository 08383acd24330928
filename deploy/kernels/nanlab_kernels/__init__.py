"""A Jupyter server extension that forks kernels from one process, which has already imported torch.

Most of a lesson's memory is imported code. Forked kernels share it, so none has to be shut down to make room.
"""

import sys
from importlib.metadata import EntryPoint

from jupyter_client.provisioning.factory import KernelProvisionerFactory
from jupyter_server.serverapp import ServerApp


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: ServerApp) -> None:
    factory = KernelProvisionerFactory.instance(parent=server)
    # Windows cannot fork, and on macOS system libraries do not survive it. A provisioner the admin chose stays.
    if sys.platform == "linux" and factory.default_provisioner_name == "local-provisioner":
        target = f"{__name__}.provisioner:ForkingProvisioner"
        factory.provisioners[__name__] = EntryPoint(__name__, target, factory.GROUP_NAME)
        factory.default_provisioner_name = __name__
