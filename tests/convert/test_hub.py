"""Loading hub models from a mock hub server on the loopback interface."""

import hashlib
import http.server
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download

import mivolo_jax as mj
from mivolo_jax.convert.export.torch import export_torch
from mivolo_jax.convert.weight_files import hub
from mivolo_jax.device_check.cases import make_random_weights
from mivolo_jax.errors import UserError
from tests.support.commands import run_command
from tests.support.random_images import save_random_image
from tests.support.small_models import make_beit_spec, make_resnet_spec, make_volo_spec

COMMIT_HASH = "c" * 40
HUGE_TIMEOUT_SECONDS = 1_500_000_000  # overflows the hub client unless it is capped
GATED_MESSAGE = "Access to this model is restricted. Please log in."


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    """Responds to /OWNER/MODEL/resolve/REVISION/FILE_NAME as the Hugging Face hub does."""

    def do_GET(self):
        *_, revision, file_name = self.path.split("/")
        self.server.requests.append((revision, file_name))
        if self.server.directory is None:
            return self.send_error(403)
        if self.server.is_gated:
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("X-Error-Message", GATED_MESSAGE)
            self.send_header("Content-Length", "0")
            return self.end_headers()
        file_path = self.server.directory / file_name
        data = file_path.read_bytes() if file_path.exists() else b""
        self.send_response(200 if file_path.exists() else 404)
        self.send_header("X-Repo-Commit", COMMIT_HASH if revision == "main" else revision)
        self.send_header("ETag", hashlib.sha1(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        if not file_path.exists() and not self.server.is_mirror:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A mock hub server, which the hub client uses with an empty cache.

    Attributes:
        directory: The files of every repository. If it is None, every response has status 403.
        requests: The (revision, file name) of each request received.
        is_gated: Whether every request is rejected for lack of a login.
        is_mirror: Whether a 404 response omits the X-Error-Code header, as hub mirrors do.
    """
    with http.server.HTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.requests, server.directory = [], tmp_path / "served"
        server.is_gated = server.is_mirror = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", endpoint)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache/hub"))
        yield server
        server.shutdown()


def test_only_data_files_are_fetched_from_one_commit(server):
    weights = make_random_weights(make_beit_spec(outputs=2))
    export_torch(weights, server.directory)
    (server.directory / "modeling.py").write_text("raise SystemExit")
    assert mj.load("someone/model").spec == weights.spec
    file_requests = {
        (revision, file_name)
        for revision, file_name in server.requests
        if revision in ("main", COMMIT_HASH)
    }
    # The revision is "main" until the first file is downloaded, and that file's commit afterwards.
    assert file_requests == {
        ("main", "adapter_config.json"),
        ("main", "processor_config.json"),
        ("main", "preprocessor_config.json"),
        (COMMIT_HASH, "model.safetensors"),
        (COMMIT_HASH, "config.json"),
    }


@pytest.mark.parametrize("spec", [make_volo_spec(), make_beit_spec()], ids=["volo", "beit"])
def test_cached_model_loads_without_requests(server, spec):
    export_torch(make_random_weights(spec), server.directory)
    mj.load("someone/model")
    server.requests.clear()
    assert mj.load("someone/model").spec == spec
    assert not server.requests


@pytest.mark.parametrize("constant_name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_huge_timeout_is_capped_during_download_and_restored(server, monkeypatch, constant_name):
    monkeypatch.setattr(constants, constant_name, HUGE_TIMEOUT_SECONDS)
    server.directory.mkdir()
    (server.directory / "faces.pt").write_text("weights")
    assert hub.Repository("someone/detector").fetch_file("faces.pt").read_text() == "weights"
    assert getattr(constants, constant_name) == HUGE_TIMEOUT_SECONDS


def test_failed_download_restores_timeout(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", HUGE_TIMEOUT_SECONDS)
    server.directory = None
    with pytest.raises(UserError, match="could not be fetched"):
        mj.load("someone/model")
    assert constants.HF_HUB_ETAG_TIMEOUT == HUGE_TIMEOUT_SECONDS


def test_long_hub_error_is_truncated_between_words(server, monkeypatch):
    def raise_long_error(*arguments, **keywords):
        raise OSError("unreachable " * 50)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_long_error)
    with pytest.raises(UserError, match=r"\((unreachable ){1,17}\.\.\.\)"):
        mj.load("someone/model")


def test_uncached_processor_config_is_not_treated_as_absent(server, tmp_path):
    export_torch(make_random_weights(make_beit_spec()), server.directory)
    mj.load("someone/model")
    next((tmp_path / "cache").rglob("preprocessor_config.json")).unlink()
    server.directory = None
    with pytest.raises(UserError, match="could not be fetched"):
        mj.load("someone/model")


def test_default_models_have_pinned_revisions_and_checksums(server, tiny_model):
    export_torch(tiny_model.weights, server.directory)
    mj.load()  # the default model
    assert ("53393526c220e34cdd7b722b36d22b6f9e5f4241", "model.safetensors") in server.requests
    with pytest.raises(UserError, match="has none of these files"):
        mj.load_detector()
    assert ("b3d071aedccd46a3b2d4b40609da6880a815f395", "yolov8x_person_face.pt") in server.requests
    (server.directory / "face_detection_yunet_2023mar.onnx").write_text("another file")
    with pytest.raises(UserError, match="not the file that this release was tested with"):
        mj.load_detector("yunet")


def test_cached_files_match_pattern_without_requests(server):
    server.directory.mkdir()
    (server.directory / "faces.pt").write_text("weights")
    path = hub.Repository("someone/detector").fetch_file("faces.pt")
    server.requests.clear()
    assert hub.Repository("someone/detector").fetch_matching_files("*.pt") == [path]
    assert not server.requests


def test_commands_report_hub_errors(server, tmp_path, capsys):
    server.directory = None
    assert run_command("convert", "someone/model", tmp_path / "out") == 1
    assert "someone/model is not a local path" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    image_path = save_random_image(tmp_path / "a.jpg")
    assert run_command("predict", image_path, "--model", "starter") == 1
    assert "--detector yunet" in capsys.readouterr().err


def test_bundled_starter_model_is_suggested_only_if_default_model_fails(server, tmp_path, capsys):
    server.directory = None
    image_path = save_random_image(tmp_path / "a.jpg")
    assert run_command("predict", image_path) == 1
    message = capsys.readouterr().err
    assert "--model starter" in message
    assert 'mj.load("starter")' in message
    assert run_command("predict", image_path, "--model", "someone/model") == 1
    assert "starter" not in capsys.readouterr().err.replace(str(tmp_path), "")


def test_model_loads_from_mirror_that_omits_error_codes(server):
    weights = make_random_weights(make_resnet_spec())
    export_torch(weights, server.directory)
    server.is_mirror = True
    assert mj.load("someone/model").spec == weights.spec


def test_adapter_in_repository_is_rejected_before_weights_are_fetched(server):
    export_torch(make_random_weights(make_beit_spec()), server.directory)
    (server.directory / "adapter_config.json").write_text("{}")
    for _ in range(2):  # the second attempt reads the cache
        with pytest.raises(UserError, match="someone/model has a LoRA or other PEFT adapter"):
            mj.load("someone/model")
    assert "model.safetensors" not in {name for _, name in server.requests}


def test_files_cached_by_another_program_load_without_requests(server):
    weights = make_random_weights(make_beit_spec())
    export_torch(weights, server.directory)
    for name in ("model.safetensors", "config.json", "preprocessor_config.json"):
        hub.Repository("someone/model").fetch_file(name)
    server.requests.clear()
    assert mj.load("someone/model").spec == weights.spec
    assert not server.requests


def test_local_directory_named_like_owner_does_not_shadow_hub_id(server, tmp_path, monkeypatch):
    weights = make_random_weights(make_beit_spec())
    export_torch(weights, server.directory)
    monkeypatch.chdir(tmp_path)
    for name in ("someone", "opencv", "yunet"):
        (tmp_path / name).mkdir()
    assert mj.load("someone/model").spec == weights.spec
    with pytest.raises(UserError, match="opencv/face_detection_yunet has none of these files"):
        mj.load_detector("yunet")
    server.requests.clear()
    with pytest.raises(UserError, match="does not exist"):  # the suffix makes this a local path
        mj.load("someone/last.ckpt")
    assert not server.requests


@pytest.mark.parametrize("load_function", [mj.load, mj.load_detector])
def test_gated_repository_error_advises_login(server, load_function):
    server.is_gated = True
    with pytest.raises(UserError, match=f"{GATED_MESSAGE}.*request access.*hf auth login"):
        load_function("someone/model")
