"""The server's side: ask the template process for a kernel, and give Jupyter a handle on it."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from jupyter_client.connect import KernelConnectionInfo
from jupyter_client.provisioning.local_provisioner import LocalProvisioner


class Template:
    """The process in template.py, started when it is first needed and again if it has died."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.lock = threading.Lock()

    def fork(self, python: list[str], arguments: list[str], cwd: str, env: dict[str, str]) -> int:
        """Start a kernel and return its process id."""
        with self.lock:
            if self.process is None or self.process.poll() is not None:
                ours, theirs = socket.socketpair()
                with ours, theirs:
                    self.channel = ours.makefile("rw")
                    command = [*python, str(Path(__file__).with_name("template.py"))]
                    self.process = subprocess.Popen(command, stdin=theirs.fileno(), env=env, start_new_session=True)
            print(json.dumps({"arguments": arguments, "cwd": cwd, "env": env}), file=self.channel, flush=True)
            return int(self.channel.readline())


class ForkedProcess:
    """The part of Popen that LocalProvisioner uses, for a process that is not the server's own child."""

    stdin = stdout = stderr = None

    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)

    def poll(self) -> int | None:
        with suppress(psutil.NoSuchProcess):
            if self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE:
                return None
        return 0

    wait = poll  # Only called once the process has ended.

    def send_signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.send_signal(number)


class ForkingProvisioner(LocalProvisioner):
    """Forks this environment's plain Python kernel, and starts any other in the ordinary way."""

    template = Template()
    process: Any
    pid: Any
    pgid: Any

    async def launch_kernel(self, cmd: list[str], **kwargs: Any) -> KernelConnectionInfo:
        # A kernel with variables of its own may need them to be set before torch is imported.
        if "ipykernel_launcher" in cmd and is_this_python(cmd[0]) and not self.kernel_spec.env:
            module = cmd.index("ipykernel_launcher")
            self.cwd = str(kwargs.get("cwd") or Path.cwd())
            env = dict(kwargs.get("env") or os.environ)
            try:
                pid = await asyncio.to_thread(self.template.fork, cmd[: module - 1], cmd[module + 1 :], self.cwd, env)
                self.process = ForkedProcess(pid)
            except (OSError, ValueError, psutil.NoSuchProcess) as error:
                self.log.warning("Could not fork a kernel: %r", error)
            else:
                self.pid = self.pgid = pid
                return self.connection_info
        self.log.info("The kernel in %s is not forked, and shares no memory.", self.kernel_spec.resource_dir)
        return await super().launch_kernel(cmd, **kwargs)


def is_this_python(program: str) -> bool:
    # Virtual environments link to one interpreter, so the folder counts as well as the file.
    theirs, ours = Path(program), Path(sys.executable)
    return theirs.parent.resolve() == ours.parent.resolve() and theirs.resolve() == ours.resolve()
