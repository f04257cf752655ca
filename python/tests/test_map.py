"""Sweeps."""

import os
import random
import signal
from pathlib import Path

import pytest
from support import rank, script, staying, wait_until

import ranklaunch
from ranklaunch._slots import Host, Pool


def test_results_come_in_order_with_a_bar_and_labelled_output(capsys):
    def trial(number, factor, *, offset):
        if number == 0:
            wait_until("the last item", Path("2").exists)
        print("tried", number)
        Path(str(number)).touch()
        return number * factor + offset

    assert ranklaunch.map(trial, iter(range(3)), [10], {"offset": 1}, hosts="localhost:2") == [1, 11, 21]
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"[item {number}] tried {number}" for number in range(3)]
    assert "3/3" in err
    assert ranklaunch.map(trial, []) == []


def test_an_item_gets_its_own_devices_and_its_share_of_the_cpus(monkeypatch):
    def trial(number):
        Path(f"here-{number}-{rank()}").touch()
        wait_until("both items", lambda: len(list(Path().glob("here-*"))) == 4)
        return [os.environ[name] for name in ("RANK", "WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4,5,6,7")
    # A Jupyter kernel sets this.
    monkeypatch.setenv("CLICOLOR_FORCE", "1")
    threads = str(max(1, len(os.sched_getaffinity(0)) // 4))
    values = ranklaunch.map(trial, range(2), exclude="localhost:1", nproc_per_node=2)
    assert values == [["0", "2", "3,5", threads], ["0", "2", "6,7", threads]]


def test_a_failure_loses_no_other_result():
    with pytest.raises(ranklaunch.MapError, match="2 of 4 items failed; the first was item 1: ZeroDiv") as caught:
        ranklaunch.map(lambda number: 6 // number, [1, 0, (it for it in []), 3], hosts="localhost:2")
    failure = caught.value
    assert failure.results == [6, None, None, 2]
    assert {index: type(error) for index, error in failure.errors.items()} == {
        1: ZeroDivisionError,
        2: ranklaunch.JobError,
    }
    assert failure.__cause__ is failure.errors[1]


def test_a_host_that_cannot_start_items_is_left_out_and_costs_no_result(capsys):
    # This remote shell stops reaching the host `b` once an item has run.
    shell = ["sh", "-c", '[ "$0" = b ] && [ -e ran ] && exit 255; exec "$@"', "{host}"]
    options = {"launcher": "exec", "launcher_args": shell, "hosts": "a:1,b:1"}
    assert ranklaunch.map(lambda number: Path("ran").touch() or number, range(6), **options) == list(range(6))
    assert capsys.readouterr().err.count("warning: no more items will run on b") == 1


def test_ctrl_c_ends_a_sweep_in_another_thread():
    text = """
        import threading

        def sweep():
            try:
                ranklaunch.map(lambda _: support.stay(), range(3))
            except ranklaunch.MapError as error:
                print(error.errors[2])

        threading.Thread(target=sweep).start()
        threading.Event().wait()
    """
    with script(text, start_new_session=True) as caller:
        staying(1)
        os.killpg(caller.pid, signal.SIGINT)
        assert caller.stdout.read() == "it did not run, since the sweep was interrupted\n"


def test_an_item_of_a_command_line_is_its_next_arguments(capsys):
    assert ranklaunch.map("echo", ["a", ["b", 2]], args=["end"], prefix="", quiet=True) == [None, None]
    assert capsys.readouterr() == ("a end\nb 2 end\n", "")


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"submit": True}, TypeError, "submit cannot be used with map"),
        ({"nproc_per_node": "auto"}, TypeError, "must be a number"),
        ({"hosts": "localhost:2", "nproc_per_node": 3}, ranklaunch.JobError, "too few hosts"),
        ({"grace": "soon"}, ranklaunch.JobError, "^invalid value"),
        ({"launcher": "slurm", "hosts": "a:2"}, ranklaunch.JobError, "map needs an allocation"),
    ],
)
def test_a_sweep_that_cannot_run_is_refused(options, kind, message):
    with pytest.raises(kind, match=message):
        ranklaunch.map(str, range(3), **options)


@pytest.mark.parametrize("seed", range(20))
def test_the_pool_gives_no_slot_twice_and_leaves_none_idle_that_would_do(seed):
    choose = random.Random(seed)
    hosts = [Host(f"n{number}", choose.sample(range(9), choose.randint(1, 8)), 1) for number in range(5)]
    nodes, ranks = choose.randint(1, 3), choose.randint(1, 3)
    pool, free, taken = Pool(hosts, nodes, ranks), {host.name: set(host.slots) for host in hosts}, []
    for _ in range(100):
        if taken and choose.random() < 0.4:
            share = taken.pop(choose.randrange(len(taken)))
            pool.give_back(share)
            for host in share:
                free[host.name].update(host.slots)
        elif share := pool.take():
            assert len({host.name for host in share}) == nodes
            for host in share:
                assert len(free[host.name].intersection(host.slots)) == ranks
                free[host.name].difference_update(host.slots)
            taken.append(share)
        else:
            assert sum(len(slots) >= ranks for slots in free.values()) < nodes
