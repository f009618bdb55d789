"""A Jupyter server extension that gives the viewer a trace file, so that no kernel is needed."""

import asyncio
import os
import subprocess
import sys
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler, path_regex
from jupyter_server.serverapp import ServerApp
from jupyter_server.services.contents.fileio import FileManagerMixin
from jupyter_server.utils import ApiPath, ensure_async, to_os_path, url_path_join
from tornado import web

from cudaviz.frontends.lab.folders import identity


class TraceHandler(APIHandler):
    auth_resource = "contents"

    @web.authenticated
    @authorized
    async def get(self, path: str) -> None:
        # The contents manager refuses what is hidden, missing or outside the server's folder.
        await ensure_async(self.contents_manager.get(path, content=False, type="file"))
        file = to_os_path(ApiPath(path), self.contents_manager.root_dir)
        # A process of its own, as a large trace would stall the server and stay in its memory.
        reader = await asyncio.to_thread(
            subprocess.run,
            [sys.executable, "-P", "-m", "cudaviz.frontends.lab.read_file", os.path.abspath(file)],
            capture_output=True,
        )
        self.set_header("Cache-Control", "no-store")
        if reader.returncode:
            lines = reader.stderr.decode(errors="replace").splitlines()
            self.set_status(422)
            await self.finish({"message": lines[-1] if lines else "The reader was killed."})
        else:
            await self.finish(reader.stdout, set_content_type="application/octet-stream")


def _jupyter_server_extension_points() -> list[dict[str, Any]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: ServerApp) -> None:
    settings = server.web_app.settings
    route = url_path_join(settings["base_url"], "cudaviz", "traces") + path_regex
    server.web_app.add_handlers(".*$", [(route, TraceHandler)])
    # With this the extension tells which files in a stack it can open.
    page = settings.setdefault("page_config_data", {})
    page["cudavizRoot"] = server.root_dir
    # A kernel that finds the same folder there exports into it, and the browser carries nothing.
    if isinstance(server.contents_manager, FileManagerMixin):
        page["cudavizDisk"] = identity(server.contents_manager.root_dir) or ""
