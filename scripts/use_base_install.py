"""Run by check-install, with the base install's Python, while a service starts."""

import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import httpx

import stereotax as sx
from stereotax_schemas.examples import load_example

checkout, installed = Path(sys.argv[1]), Path(sx.__file__).parents[1]
assert checkout not in installed.parents and not find_spec("torch")

# The build silently omits every file that git ignores.
for directory in ("schemas", "data", "store", "worker", "server", "client"):
    for file in (checkout / directory).rglob("*"):
        if file.is_file() and "__pycache__" not in file.parts:
            assert (installed / file.relative_to(checkout / directory)).is_file(), (
                f"{file} is missing"
            )

deadline = time.monotonic() + 300
while True:
    try:
        lab = sx.connect()
        if lab.models():
            break
    except sx.Unavailable:
        pass
    assert time.monotonic() < deadline, "the service did not start"
    time.sleep(0.5)

result = lab.run(load_example("knockout"), progress=False)
result.save("result")
assert sx.load_result("result")["answers"].equals(result["answers"])
assert result.plot()._repr_png_() and "<table" in result._repr_html_()
url = repr(lab).split()[-1].removesuffix(">")
assert "<html" in httpx.get(url).text and httpx.get(f"{url}/page/main.js").is_success

command = [Path(sys.executable).with_name("stereotax"), "study", "knockout", "--quick"]
subprocess.run([*command, "--model", result.model_info.name, "--out", "study"], check=True)
assert Path("study/report.html").is_file()
