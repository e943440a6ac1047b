import json
import re
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

import draftwood
from tests.models import SMALL
from tests.server.running import ROOT, serve

DOCKERFILE = (ROOT / "configs/gateways/Dockerfile").read_text()
LINKED = [path.name for path in (ROOT / "draftwood").iterdir() if path.is_symlink()]


@pytest.fixture(scope="module")
def wheel():
    return max((ROOT / "dist").glob(f"draftwood-{draftwood.__version__}-*.whl"), key=lambda path: path.stat().st_mtime)


def dockerfile(instruction):
    return json.loads(re.search(rf"(?m)^{instruction} (\[.*\])$", DOCKERFILE)[1])


def test_it_holds_the_kernels_and_every_tracked_file_of_the_package(wheel):
    tracked = subprocess.check_output(["git", "ls-files", "draftwood", *LINKED], cwd=ROOT, text=True).splitlines()
    files = [name for name in tracked if (ROOT / name).is_file() and not name.endswith((".h", ".cpp"))]
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    modules = {name for name in held if name.endswith(".so")}
    assert held - modules == {f"draftwood/{name.removeprefix('draftwood/')}" for name in files}
    assert {"_features", "_portable"} < {Path(name).name.partition(".")[0] for name in modules}


def test_it_serves_by_the_dockerfiles_commands(wheel, tmp_path):
    """The new environment borrows this one's other packages. The server keeps to loopback, and to a free port."""
    venv.create(tmp_path)
    install = ["--python", tmp_path / "bin/python", "install", "--no-deps", "--no-compile", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    packages = sysconfig.get_path("purelib", vars={"base": tmp_path})
    Path(packages, "borrowed.pth").write_text(str(Path(pytest.__file__).parents[1]))
    outside = ["env", "--unset=PYTHONPATH", f"--chdir={tmp_path}"]
    program, verb, *flags = dockerfile("ENTRYPOINT") + dockerfile("CMD")
    command = [*outside, program.replace("/opt/draftwood", str(tmp_path))]
    assert verb == "serve"
    with serve(SMALL, *flags, "--host", "127.0.0.1", command=command) as server:
        assert server.http.get("/version").json() == {"version": draftwood.__version__}
        assert "shipped head" in server.http.get("/draft").json()["draft"]
        assert "Paris" in server.chat("What is the capital of France?", temperature=0).choices[0].message.content
        assert "<html" in server.http.get("/dashboard").text
        assert str(tmp_path) in Path(f"/proc/{server.engine_pid()}/maps").read_text()
        _, *check = (word.replace("http://127.0.0.1:8000", server.url) for word in dockerfile("HEALTHCHECK CMD"))
        subprocess.run([sys.executable, *check], check=True)
