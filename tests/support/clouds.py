"""Loopback servers that speak as much of GCS's and the Hub's protocols as their real clients need."""

import base64
import json
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support.server import Handler, Request, Server


class JsonHandler(Handler):
    def parse(self):
        parts = urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.asked = Request(unquote(parts.path), parts.query, headers, self.connection)
        self.server.requests.append(self.asked)
        if self.server.holds(self.asked):
            self.server.hold(self.asked)
        return self.asked.path, {name: values[0] for name, values in parse_qs(parts.query).items()}

    def answer(self, status, document, **headers):
        body = json.dumps(document).encode()
        self.reply(status, len(body), Content_Type="application/json", **headers)
        self.wfile.write(body)

    def files(self):
        root = self.server.root
        return {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*")) if path.is_file()}


class Gcs(JsonHandler):
    """The bucket ``b``. With `server.get_only`, listing is forbidden, and so a missing object is too."""

    def do_GET(self):
        (path, query), files = self.parse(), self.files()
        found = re.fullmatch(r"(/download)?/storage/v1/b/b/o/?(.*)", path)

        def facts(name):
            return {"bucket": "b", "name": name, "size": str(files[name].stat().st_size), "etag": "1"}

        if found and found[2] in files:
            return self.send_file(files[found[2]], path, None) if found[1] else self.answer(200, facts(found[2]))
        if getattr(self.server, "get_only", False):
            return self.answer(403, {"error": {"code": 403, "message": "no storage.objects.list access"}})
        if not found or found[2]:
            return self.answer(404, {"error": {"code": 404, "message": "No such object"}})
        prefix = query.get("prefix", "")
        names = [name for name in files if name.startswith(prefix)]
        deeper = [name for name in names if query.get("delimiter") and "/" in name[len(prefix) :]]
        folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper})
        self.answer(200, {"items": [facts(name) for name in names if name not in deeper], "prefixes": folders})


class Hub(JsonHandler):
    """The dataset ``org/data``, which needs the token ``secret``. Its shards redirect to `server.cdn`."""

    def do_GET(self):
        (path, query), files = self.parse(), self.files()
        if "/org/data" not in path or self.headers.get("Authorization") != "Bearer secret":
            return self.answer(401, {"error": "Invalid username or password."}, X_Error_Code="RepoNotFound")
        if found := re.fullmatch(r"/datasets/org/data/resolve/main/(.+)", path):
            return self.resolve(found[1], files)
        if not (found := re.fullmatch(r"/api/datasets/org/data/tree/main/?(.*)", path)):
            return self.answer(200, {"id": "org/data", "sha": "0" * 40})
        prefix, entries = f"{found[1]}/".lstrip("/"), {}
        for name in (name for name in files if name.startswith(prefix)):
            folder, deeper, _ = name[len(prefix) :].partition("/")
            if deeper:
                entries[prefix + folder] = {"type": "directory"}
            if not deeper or query.get("recursive", "").lower() == "true":
                entries[name] = {"type": "file", "size": files[name].stat().st_size}
        if not entries:
            return self.answer(404, {"error": "Entry not found"}, X_Error_Code="EntryNotFound")
        self.answer(200, [{"path": name, "oid": "1", **facts} for name, facts in entries.items()])

    def resolve(self, name, files):
        if getattr(self.server, "gated", False):
            self.answer(403, {}, X_Error_Code="GatedRepo", X_Error_Message="Access to org/data is restricted")
        elif name not in files:
            self.answer(404, {"error": "Entry not found"}, X_Error_Code="EntryNotFound")
        elif name.endswith(".tar"):
            self.reply(302, Location=f"{self.server.cdn.url}/{quote(name)}?{self.server.cdn.query}")
        else:
            self.send_file(files[name], name, None)

    def do_POST(self):
        (path, _), body = self.parse(), self.rfile.read(int(self.headers["Content-Length"]))
        if "/paths-info/" in path:  # which older clients ask
            found = ((name, self.server.root / name) for name in parse_qs(body.decode())["paths"])
            facts = [
                {"path": name, "oid": "1", "size": own.stat().st_size, "type": "file" if own.is_file() else "directory"}
                for name, own in found
                if own.exists()
            ]
            return self.answer(200, facts)
        if "/preupload/" in path:
            modes = [{**file, "uploadMode": "regular", "shouldIgnore": False} for file in json.loads(body)["files"]]
            return self.answer(200, {"files": modes})
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                file = self.server.root / line["value"]["path"]
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(base64.b64decode(line["value"]["content"]))
        self.answer(200, {"commitUrl": f"{self.server.url}/datasets/org/data/commit/{'1' * 40}", "commitOid": "1" * 40})


def scripted(answer):
    """A server that calls `answer(handler)` first, and serves its folder's file unless that returns True."""

    class Scripted(JsonHandler):
        def do_GET(self):
            if not answer(self):
                super().do_GET()

        def page(self, status, body=b"", **headers):
            self.reply(status, len(body), **headers)
            self.wfile.write(body)
            return True

        do_CONNECT = do_GET

    return lambda root, **options: Server(root, handler=Scripted, **options).running()
