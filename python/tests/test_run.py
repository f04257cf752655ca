"""Functions and command lines that succeed."""

import hashlib
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from support import output_of, rank, wait_until

import ranklaunch


def test_a_closure_gives_its_values_by_rank():
    base = 10
    values = ranklaunch.run(lambda a, *, b: (base + rank(), a, b), args=("a",), kwargs={"b": None}, nproc_per_node=3)
    assert values == [(10, "a", None), (11, "a", None), (12, "a", None)]
    assert os.listdir(os.environ["TMPDIR"]) == []


def test_a_script_needs_no_guard_and_keeps_its_own_classes():
    Path("beside.py").write_text("NUMBER = 5")
    output = output_of("""
        import pickle, beside
        assert not {"torch", "numpy", "jax", "tqdm"} & set(sys.modules)
        unit = "s"

        class Score:
            def show(self):
                return f"{self.value} {unit}"

        def measure():
            score = pickle.loads(pickle.dumps(Score()))
            score.value = beside.NUMBER
            return score

        [score] = ranklaunch.run(measure, cwd="/")
        unit = "ms"
        print(type(score) is Score, score.show())
    """)
    assert output == "True 5 ms\n"


def test_with_sync_a_module_beside_the_script_is_that_of_the_copy():
    Path("lib").mkdir()
    Path("lib/beside.py").write_text("def where(): return __file__")
    output = output_of("""
        sys.path.insert(0, "lib")
        import beside
        print(*ranklaunch.run(beside.where, sync=True))
    """)
    assert "/.cache/launch/sync/" in output and output.endswith("/lib/beside.py\n")


def test_large_values_arrive_whole_in_both_directions():
    data = random.Random(1).getrandbits(8 * 12_345_678).to_bytes(12_345_678, "little")
    values = ranklaunch.run(lambda data: data[rank() :], args=(data,), nproc_per_node=2)
    assert [hashlib.md5(value).digest() for value in values] == [hashlib.md5(it).digest() for it in (data, data[1:])]


def test_only_the_last_attempt_gives_results():
    def flaky():
        attempt = int(os.environ["LAUNCH_ATTEMPT"])
        if attempt == 0 and rank() == 1:
            raise ValueError("once")
        return attempt

    assert ranklaunch.run(flaky, nproc_per_node=2, max_restarts=1) == [1, 1]


def test_a_spare_takes_over_from_a_lost_host():
    def where():
        if os.environ["HOST_NAME"] == "a":
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1000)
        return os.environ["HOST_NAME"]

    hosts = {"launcher": "exec", "launcher_args": "env HOST_NAME={host}", "hosts": "a:1,b:1"}
    assert ranklaunch.run(where, num_nodes=1, max_restarts=1, **hosts) == ["b"]


def test_a_function_that_exits_0_gives_none():
    assert ranklaunch.run(sys.exit) == [None]


def test_output_is_shown_while_the_function_runs(capsys):
    def talk():
        print("out é")
        print("err", file=sys.stderr)
        wait_until("the caller to have seen that", Path("seen").exists)

    job, seen = ranklaunch.start(talk, prefix="<{rank}> "), ["", ""]

    def has_seen_all():
        seen[:] = [old + new for old, new in zip(seen, capsys.readouterr())]
        return seen == ["<0> out é\n", "<0> err\n"]

    wait_until("the output", has_seen_all)
    Path("seen").touch()
    assert job.results() == [None]


def test_calls_from_several_threads_run_at_once():
    def meet(number):
        Path(f"here-{number}").touch()
        wait_until("the other jobs", lambda: len(list(Path().glob("here-*"))) == 4)
        return number

    threads, files = threading.active_count(), len(os.listdir("/dev/fd"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda number: ranklaunch.run(meet, [number]), range(4))) == [[0], [1], [2], [3]]
    wait_until(
        "nothing to be left", lambda: threading.active_count() <= threads and len(os.listdir("/dev/fd")) <= files
    )


def test_a_command_line_stands_in_for_the_function(capsys):
    Path("show.py").write_text("import sys; print(sys.executable, sys.argv[1:])")
    assert ranklaunch.run("show.py 'a b' --hosts", args=[0.5, Path("$x")], nproc_per_node=2, show=[1], prefix="") == [
        None,
        None,
    ]
    assert capsys.readouterr().out == f"{sys.executable} ['a b', '--hosts', '0.5', '$x']\n"
    with pytest.raises(ranklaunch.JobError, match="rank 0 on localhost exited with code 7") as caught:
        ranklaunch.run(["sh", "-c", "exit 7"])
    assert (caught.value.exit_code, caught.value.rank) == (7, 0)


def test_options_take_python_values_and_stay_off_every_command_line():
    def look():
        command_lines = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                command_lines.append(path.read_bytes())
            except OSError:
                pass
        secret = os.environ["TOKEN"]
        return secret, os.environ["WRAPPED"], any(secret.encode() in line for line in command_lines)

    secret = f"-s 'e' $({os.getpid()})\n"
    options = {"grace": timedelta(seconds=1.5), "timeout": 100.5, "num_nodes": (1, 1), "no_restart_on": [2, 3]}
    values = ranklaunch.run(
        look, env={"TOKEN": secret}, wrap=["env", "WRAPPED=a b"], python=sys.executable, name=None, **options
    )
    assert values == [(secret, "a b", False)]


def test_settings_apply_and_false_turns_a_switch_off(capsys):
    Path("launch.toml").write_text("nproc-per-node = 2\ndry-run = true")
    assert ranklaunch.run(rank) == []
    assert "ranklaunch_rank" in capsys.readouterr().out
    assert ranklaunch.run(rank, dry_run=False) == [0, 1]


def test_an_empty_command_line_runs_the_roles_and_a_function_does_not(capsys):
    Path("launch.toml").write_text('hosts = "localhost:2"\n[role.talker]\ncommand = ["echo", "hello"]')
    assert ranklaunch.run([], show=["talker"], prefix="") == [None, None]
    assert ranklaunch.run(rank) == [0, 1]
    assert ranklaunch.map(str, [1], quiet=True) == ["1"]
    assert capsys.readouterr().out == "hello\nhello\n"


def test_warm_ranks_share_the_imports_of_the_function(capsys):
    assert ranklaunch.run(lambda: pytest.__name__, nproc_per_node=2, warm=True, verbose=1) == ["pytest"] * 2
    assert "imported once for all ranks: pytest" in capsys.readouterr().err


def test_a_temporary_folder_too_long_for_a_socket_is_passed_over(monkeypatch, capsys):
    long = Path("x" * 120).absolute()
    long.mkdir()
    monkeypatch.setenv("TMPDIR", str(long))
    assert ranklaunch.run(rank) == [0]
    assert "using /tmp instead" in capsys.readouterr().err
    assert os.listdir(long) == []
