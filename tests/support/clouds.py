"""Loopback servers that speak as much of GCS's and the Hub's protocols as their real clients need."""

import base64
import hashlib
import json
import re
import shutil
import threading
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
        if self.command != "HEAD":
            self.wfile.write(body)

    def files(self, root=None):
        root = root or self.server.root
        found = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*")) if path.is_file()}
        return {name: path for name, path in found.items() if not name.startswith(".commits/")}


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


class Azure(JsonHandler):
    """The container ``c`` of the account ``tests``, whose blobs can be read but not listed."""

    def do_GET(self):
        path, query = self.parse()
        file = self.server.root / path.removeprefix("/tests/c/")
        if "comp" in query:
            self.reply(403, x_ms_error_code="AuthorizationPermissionMismatch")
        elif not file.is_file():
            self.reply(404, x_ms_error_code="BlobNotFound")
        elif self.command == "HEAD":
            self.reply(200, file.stat().st_size, ETag=f'"{file.stat().st_mtime_ns}"', x_ms_blob_type="BlockBlob")
        else:
            self.headers["Range"] = self.headers["x-ms-range"]
            self.send_file(file, path, None)


class Hub(JsonHandler):
    """The dataset ``org/data``, which needs the token ``secret``. Its shards redirect to `server.cdn`.

    Its main branch is the server's folder, so changing a file there is a push.
    """

    committing = threading.Lock()

    def commit(self, revision):
        """The name and the files of a revision."""
        if revision == "main":
            with self.committing:
                files = self.files()
                contents = b"".join(name.encode() + path.read_bytes() for name, path in files.items())
                revision = hashlib.sha1(contents).hexdigest()
                if not (copy := self.server.root / ".commits" / revision).exists():
                    shutil.copytree(self.server.root, copy, ignore=shutil.ignore_patterns(".commits"))
        return revision, self.files(self.server.root / ".commits" / revision)

    def do_GET(self):
        path, query = self.parse()
        if "/org/data" not in path or self.headers.get("Authorization") != "Bearer secret":
            return self.answer(401, {"error": "Invalid username or password."}, X_Error_Code="RepoNotFound")
        found = re.fullmatch(r".*/org/data(?:/(resolve|tree|revision)/(\w+))?/?(.*)", path)
        commit, files = self.commit(found[2] or "main")
        if found[1] == "resolve":
            return self.resolve(commit, found[3], files)
        if found[1] != "tree":
            return self.answer(200, {"id": "org/data", "sha": commit})
        prefix, entries = f"{found[3]}/".lstrip("/"), {}
        for name in (name for name in files if name.startswith(prefix)):
            folder, deeper, _ = name[len(prefix) :].partition("/")
            if deeper:
                entries[prefix + folder] = {"type": "directory"}
            if not deeper or query.get("recursive", "").lower() == "true":
                data = files[name].read_bytes()
                entries[name] = {"type": "file", "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        if not entries:
            return self.answer(404, {"error": "Entry not found"}, X_Error_Code="EntryNotFound")
        self.answer(200, [{"path": name, "oid": "1", **facts} for name, facts in entries.items()])

    def resolve(self, commit, name, files):
        if getattr(self.server, "gated", False):
            self.answer(403, {}, X_Error_Code="GatedRepo", X_Error_Message="Access to org/data is restricted")
        elif name not in files:
            self.answer(404, {"error": "Entry not found"}, X_Error_Code="EntryNotFound")
        elif name.endswith(".tar"):
            self.reply(302, Location=f"{self.server.cdn.url}/.commits/{commit}/{quote(name)}?{self.server.cdn.query}")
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
        assert path.endswith("/commit/main")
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
