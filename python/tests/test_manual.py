import re
import subprocess
import sys
from pathlib import Path

GUIDE = Path(__file__).parents[2] / "docs/guides/python.md"


def test_the_blocks_of_the_guide_run_as_one_script():
    Path("guide.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.S)))
    outcome = subprocess.run([sys.executable, "guide.py"], capture_output=True, text=True, timeout=120)
    assert outcome.returncode == 0, outcome.stderr
    assert outcome.stdout.splitlines() == [
        "rank 1 failed: the loss is not a number",
        "item 1 failed: lr 2.0 has diverged",
    ]
