"""Has a Jupyter kernel train, and interrupts it during a second job."""

import json
import subprocess
from pathlib import Path

from jupyter_client.manager import start_new_kernel

SECOND_JOB = """
import time
ranklaunch.run(lambda: print("up") or time.sleep(1000), hosts="node[0-1]:1", color="never")
"""


def processes(pattern):
    commands = [["ps", "-eo", "args"], *(["ssh", node, "ps -eo args"] for node in ("node0", "node1"))]
    lines = "".join(subprocess.check_output(command, text=True) for command in commands).splitlines()
    return [line for line in lines if any(word in line for word in pattern)]


def on_message(message):
    if message["msg_type"] == "stream" and message["content"]["name"] == "stdout":
        seen["output"] += message["content"]["text"]
        if seen["output"].count("up\n") == 2:
            seen["ranks_before"] = len(processes(["-m ranklaunch_"]))
            kernel.interrupt_kernel()


kernel, client = start_new_kernel(startup_timeout=120)
try:
    first_cell = Path("train.py").read_text().partition("# The end of the cell.")[0]
    reply = client.execute_interactive(first_cell, user_expressions={"result": "over_ssh"})["content"]
    seen = {
        "result": json.loads(reply["user_expressions"]["result"]["data"]["text/plain"].replace("'", '"')),
        "output": "",
    }
    seen["error"] = client.execute_interactive(SECOND_JOB, output_hook=on_message)["content"].get("ename")
    seen["left"] = processes(["-m ranklaunch_", "--run-for-python", "--launch-agent"])
finally:
    client.stop_channels()
    kernel.shutdown_kernel()
print(json.dumps(seen))
