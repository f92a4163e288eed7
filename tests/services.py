"""Stand-ins on loopback for a web server, S3, Cloud Storage and the Hugging Face hub.

One server plays all four, from one dict of files, and can be told to misbehave.
"""

import hashlib
import io
import json
import re
import threading
import uuid
from datetime import UTC, datetime
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

BUCKET, REPOSITORY = "bucket", "datasets/someone/corpus"
MODEL = "someone/model"


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.sent = []  # For each download: the file, the first byte and the number of bytes.
        self.headers = []
        self.most_bytes = None  # A download breaks off after so many.
        self.statuses = []  # The next requests get these.
        self.serves_ranges = self.tells_versions = True
        self.after_download = lambda: None
        self.intercept = lambda method, path: None  # It may wait, or give a status to answer with.
        self.commits, self.is_gated = {"main": "a" * 40}, False  # A model's files are COMMIT/NAME.
        self.parts = {}  # For each upload to S3 that is under way, its parts by number.
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def address(self, scheme):
        roots = {"http": f"{self.url}/web", "hf": f"hf://{REPOSITORY}"}
        return roots.get(scheme, f"{scheme}://{BUCKET}")

    def environment(self, home):
        """Every client is sent here, with made-up credentials or none, and never looks for any."""
        return {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_REGION": "us-east-1",
            "STORAGE_EMULATOR_HOST": self.url,
            "NO_GCE_CHECK": "true",
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": "made-up",
            "HOME": str(home),
        }

    def handle_error(self, request, address):
        """A client may hang up at any time."""


def _element(name, content):
    return f"<{name}>{content}</{name}>".encode()


def _unchunked(source):
    chunks = []
    while size := int(source.readline().partition(b";")[0], 16):
        chunks.append(source.read(size))
        source.readline()
    while source.readline().strip():  # Trailing headers hold checksums.
        pass
    return b"".join(chunks)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        """The tests read `sent` and `headers`, so nothing is logged."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        body = self.body()
        server.headers.append(self.headers)
        if server.statuses:
            return self.reply(b"", server.statuses.pop(0))
        if status := server.intercept(self.command, path):
            return self.reply(b"", status)
        if self.command not in ("GET", "HEAD") and re.match(rf"/{BUCKET}(/|$)", path):
            return self.s3_change(path.removeprefix(f"/{BUCKET}")[1:], query, body)
        for pattern, answer in (
            (r"/web/(.*)", self.web),
            (rf"/{MODEL}/resolve/(.*)", self.hub_model),
            (rf"/storage/v1/b/{BUCKET}(?:/o/?(.*))?", self.cloud_storage),
            (rf"/{BUCKET}/?(.*)", self.s3),
            (rf"/api/{REPOSITORY}/tree/main/?(.*)", self.hub_tree),
            (rf"/api/{REPOSITORY}/paths-info/main()", lambda *_: self.hub_paths(body.decode())),
            (rf"/api/{REPOSITORY}()", lambda *_: self.reply({"id": "someone/corpus"})),
            (rf"/{REPOSITORY}/resolve/main/(.*)", lambda name, _: self.download(name)),
        ):
            if found := re.fullmatch(pattern, path):
                return answer(found[1], query)
        return self.reply(b"", 404)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def body(self):
        if self.headers.get("Transfer-Encoding") == "chunked":
            body = _unchunked(self.rfile)
        else:
            body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
            assert len(body) == size, "the client hung up"
        is_wrapped = "aws-chunked" in self.headers.get("Content-Encoding", "")
        return _unchunked(io.BytesIO(body)) if is_wrapped else body

    def reply(self, body, status=200, headers=(), most_bytes=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:most_bytes])

    def tag(self, name):
        return hashlib.sha1(self.server.files[name]).hexdigest()

    def time(self, name):
        return datetime.fromtimestamp(int(self.tag(name)[:7], 16), UTC)

    def children(self, prefix):
        """Return the files and the folders, with a slash, that lie directly under a prefix."""
        rests = (
            name.removeprefix(prefix) for name in [*self.server.files] if name.startswith(prefix)
        )
        names = sorted({prefix + "".join(rest.partition("/")[:2]) for rest in rests})
        return [n for n in names if not n.endswith("/")], [n for n in names if n.endswith("/")]

    def download(self, name):
        server = self.server
        if name not in server.files:
            return self.reply(b"", 404)
        content, status, start = server.files[name], 200, 0
        headers = {"x-goog-generation": 1}
        if server.tells_versions:
            headers |= {"ETag": self.tag(name)}
            headers |= {"Last-Modified": format_datetime(self.time(name), usegmt=True)}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and server.serves_ranges:
            start, end = int(asked[1]), min(int(asked[2] or len(content)) + 1, len(content))
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(content)}"
            content, status = content[start:end], 206
        most_bytes = server.most_bytes
        if self.command == "GET":
            server.sent.append((name, start, len(content[:most_bytes])))
            server.after_download()
        return self.reply(content, status, headers, most_bytes)

    def web(self, name, query):
        if any(self.children(f"{name}/")):
            return self.reply(b"", 301, {"Location": f"/web/{name}/"})
        files, folders = self.children(name)
        if name[-1:] not in ("", "/") or not files + folders:
            return self.download(name)
        links = ["../", "?C=N;O=D", "#top", "/elsewhere/"]
        links += [quote(each.removeprefix(name)) for each in files + folders]
        page = "".join(f'<a href="{link}">link</a>' for link in links)
        return self.reply(page.encode(), headers={"Content-Type": "text/html"})

    def s3(self, name, query):
        if name or self.command == "HEAD":
            return self.download(name) if name else self.reply(b"")
        files, folders = self.children(prefix := query.get("prefix", ""))
        if "delimiter" not in query:
            files, folders = [each for each in [*self.server.files] if each.startswith(prefix)], []
        items = [f"<CommonPrefixes><Prefix>{each}</Prefix></CommonPrefixes>" for each in folders]
        items += [
            f"<Contents><Key>{each}</Key><Size>{len(self.server.files[each])}</Size>"
            f"<LastModified>{self.time(each):%Y-%m-%dT%H:%M:%SZ}</LastModified></Contents>"
            for each in files
        ]
        head = f"<IsTruncated>false</IsTruncated><KeyCount>{len(items)}</KeyCount>"
        return self.reply(f"<ListBucketResult>{head}{''.join(items)}</ListBucketResult>".encode())

    def s3_change(self, name, query, body):
        """As in S3, an object appears whole or not at all."""
        files, parts, upload = self.server.files, self.server.parts, query.get("uploadId")
        if "uploads" in urlsplit(self.path).query.rstrip("=").split("&"):
            parts[upload := uuid.uuid4().hex] = {}
            content = f"<UploadId>{upload}</UploadId>"
            return self.reply(_element("InitiateMultipartUploadResult", content))
        if not name:
            for key in re.findall("<Key>(.*?)</Key>", body.decode()):
                files.pop(key, None)
            return self.reply(_element("DeleteResult", ""))
        if self.command == "POST":
            sent = parts.pop(upload)
            numbers = re.findall(r"<PartNumber>(\d+)<", body.decode())
            files[name] = b"".join(sent[number] for number in numbers)
            return self.reply(_element("CompleteMultipartUploadResult", "<ETag>0</ETag>"))
        place, key = (parts, upload) if upload else (files, name)
        if self.command == "DELETE":
            place.pop(key, None)
            return self.reply(b"", 204)
        if upload:
            place, key = parts[upload], query["partNumber"]
        place[key] = body
        return self.reply(b"", headers={"ETag": "0"})

    def cloud_storage(self, name, query):
        def described(name):
            size, time = len(self.server.files[name]), f"{self.time(name):%Y-%m-%dT%H:%M:%SZ}"
            times = {"timeCreated": time, "updated": time}
            return {"bucket": BUCKET, "name": name, "size": size, "generation": 1, **times}

        if name is None:
            return self.reply({"name": BUCKET})
        if not name:
            files, folders = self.children(prefix := query.get("prefix", ""))
            if "delimiter" not in query:
                files, folders = [each for each in self.server.files if each.startswith(prefix)], []
            return self.reply({"items": list(map(described, files)), "prefixes": folders})
        if query.get("alt") == "media" or name not in self.server.files:
            return self.download(name)
        return self.reply(described(name))

    def hub_model(self, path, query):
        revision, _, name = path.partition("/")
        commit, files = self.server.commits.get(revision, revision), self.server.files
        if self.server.is_gated:
            return self.reply(b"", 401, {"X-Error-Code": "GatedRepo"})
        if not any(self.children(f"{commit}/")):
            return self.reply(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        if (name := f"{commit}/{name}") not in files:
            return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.reply(files[name], headers={"ETag": self.tag(name), "X-Repo-Commit": commit})

    def hub_entry(self, name):
        if name not in self.server.files:
            return {"type": "directory", "path": name.rstrip("/"), "oid": "0"}
        size = len(self.server.files[name])
        return {"type": "file", "path": name, "size": size, "oid": self.tag(name)}

    def hub_tree(self, name, query):
        files, folders = self.children(name and f"{name}/")
        if not files + folders:
            return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound"})
        return self.reply(list(map(self.hub_entry, files + folders)))

    def hub_paths(self, body):
        names = [value for key, value in parse_qsl(body) if key == "paths"]
        known = [n for n in names if n in self.server.files or any(self.children(f"{n}/"))]
        return self.reply(list(map(self.hub_entry, known)))
