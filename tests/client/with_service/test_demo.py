"""The demo, which is also every example run through the service on real weights."""

import re
import subprocess

from stereotax_schemas.examples import TITLES
from tests.server.harness import STEREOTAX


def test_the_demo_reports_a_finding_for_each_core_spec(needs_redis):
    demo = subprocess.run([*STEREOTAX, "demo", "--device", "cpu"], capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    text = " ".join(demo.stdout.split())
    assert "the server are up" in text
    assert all(title in text for title in TITLES.values())
    assert "to rank 1 after" in text
    assert all(float(shift) > 5 for shift in re.findall(r"the answer (\S+) logits", text))
    assert text.count("logits toward Tokyo") == 2
