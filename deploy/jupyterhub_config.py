"""JupyterHub for one class on one Linux machine. docs/jupyterhub.md has the steps around it."""

import sys
from pathlib import Path

c = get_config()  # noqa: F821

roster = Path("learners.txt")
if not roster.is_file():
    sys.exit(f"There is no {roster.resolve()}. Write one account name a line in it.")

# Only these names may log in, each with the password of its Unix account.
c.Authenticator.allowed_users = set(roster.read_text().split())
c.Authenticator.allow_existing_users = False

# Passwords must not cross a network in the clear: put an HTTPS proxy in front, or set ssl_key and ssl_cert.
c.JupyterHub.bind_url = "http://127.0.0.1:8000"

c.Spawner.cmd = [str(Path(sys.executable).with_name("jupyterhub-singleuser"))]
c.Spawner.default_url = "/lab"
# This spawner enforces no limit, but passes it on as CPU_LIMIT, and each lesson then keeps torch to one thread.
c.Spawner.cpu_limit = 1
# A whole class starts its servers in the same minute.
c.Spawner.start_timeout = 300
c.Spawner.http_timeout = 300
