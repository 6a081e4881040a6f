"""A mock of Google Cloud Storage on loopback, and the settings that keep every client on it."""

import contextlib
import http

from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import objects

from tests import helpers


@contextlib.contextmanager
def serve(folder, monkeypatch):
    """Serves gs://bucket to new processes, and gives the folder of its objects.

    gs://closed refuses everyone.
    """
    download, handle = objects.download, server.Router.handle

    def download_with_generation(request, response, storage):
        """TensorStore needs this header, which the real service sends."""
        download(request, response, storage)
        if response.status < 300:
            found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = found["generation"]

    def handle_unless_closed(router, method):
        if "/b/closed" not in router._request_handler.path:
            return handle(router, method)
        response = server.Response(router._request_handler)
        response.status = http.HTTPStatus.UNAUTHORIZED
        response.json({"error": {"code": 401, "message": "Anonymous caller has no access."}})
        return response.close()

    monkeypatch.setattr(objects, "download", download_with_generation)
    monkeypatch.setattr(server.Router, "handle", handle_unless_closed)
    port = helpers.free_port()
    url = f"http://127.0.0.1:{port}"
    variables = {
        # gcsfs
        "STORAGE_EMULATOR_HOST": url,
        "FSSPEC_GCS_TOKEN": "anon",
        "GCSFS_NO_TELEMETRY": "1",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        # ArrayRecord
        "CLOUD_STORAGE_EMULATOR_ENDPOINT": url,
        "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
        # TensorStore
        "TENSORSTORE_GCS_HTTP_URL": url,
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "token",
        # Given any credentials, Orbax would ask the real service about the bucket.
        "GOOGLE_APPLICATION_CREDENTIALS": str(folder / "absent.json"),
        "HOME": str(folder / "home"),  # Data is built there before it is uploaded.
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with server.create_server("127.0.0.1", port, default_bucket="bucket", data_dir=str(folder)):
        yield folder / ".cloudstorage/bucket"
