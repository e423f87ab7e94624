"""A page's Python samples run in order, as one program."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SAMPLES = {
    page.name: samples
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    if (samples := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
}


@pytest.mark.parametrize("page", sorted(SAMPLES))
def test_page_samples_run(page, tmp_path, monkeypatch):
    program = "".join(SAMPLES[page])
    for library in re.findall(r"^(?:import|from) (\w+)", program, re.M):
        pytest.importorskip(library)
    if "torch" in program:
        pytest.importorskip("torch").manual_seed(0)
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("matplotlib").use("agg")
    exec(compile(program, page, "exec"), {})


def test_ci_runs_the_readme_test_command():
    commands = re.findall(r"^```sh\n(.*nox.*)\n```", (ROOT / "README.md").read_text("utf-8"), re.M)
    assert commands[0] in (ROOT / ".ci" / "run").read_text()
