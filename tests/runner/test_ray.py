"""A real local Ray instance, through the real command."""

import os
import signal
import socket
import sys
from collections import Counter
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest

from kvexp.errors import KvexpError
from tests.runner.commands import PREFIX_TOKENS, finish, length_of, survivors, wait_for

RAY = "executor=ray", "executor.workers=2"


def listening(processes):
    hosts = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            hosts |= {ip_address(c.laddr.ip) for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
    return {getattr(host, "ipv4_mapped", None) or host for host in hosts}


def test_a_killed_worker_and_a_deadly_row_leave_the_single_process_results(job, tmp_path, no_mlflow):
    job.write_rows(40)
    deadly = 39
    process = job.start(*RAY, "batch_size=12", SPY_SECONDS="0.15", SPY_CRASH=str(PREFIX_TOKENS + length_of(deadly)))
    wait_for(lambda: len({pid for pid, _ in job.seen()}) == 2 and job.n_stored(), process)
    family = psutil.Process(process.pid).children(recursive=True)
    victim = job.seen()[-1][0]
    assert victim in {child.pid for child in family}
    os.kill(victim, signal.SIGKILL)
    hosts = listening([psutil.Process(process.pid), *family])
    output = finish(process)

    assert process.returncode == 1 and "Traceback" not in output, output
    assert output.count("Another takes over") == 4
    assert "row 39 (task default), 3 workers died on its context" in output
    assert hosts and all(host.is_loopback for host in hosts)
    assert not survivors(family)
    times = Counter(row for _, row in job.seen())
    assert times.pop(deadly) in (2, 3)  # it may only have been waiting at the first death
    assert max(times.values()) == 2 and times.total() < 39 + 12
    assert job.statuses() == ["FAILED"] * 4

    job.run(f"output_dir={tmp_path / 'single'}")
    assert job.answers() == {key: value for key, value in job.answers(tmp_path / "single").items() if key[2] != deadly}


def test_ctrl_c_leaves_no_process(job):
    process = job.start("executor=ray", "executor.workers=1", SPY_SECONDS="60")
    wait_for(job.seen, process)
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    output = finish(process, seconds=30)
    assert process.returncode == 130 and "to resume" in output and "Traceback" not in output, output
    assert job.seen()[0][0] in {child.pid for child in family}
    assert not survivors(family)


def test_an_unreachable_cluster(job):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(KvexpError, match=r"cannot reach a Ray cluster \(Connection refused\)"):
            job.run(*RAY, f"executor.address=127.0.0.1:{closed.getsockname()[1]}")
    with pytest.raises(KvexpError, match="give host:port"):
        job.run(*RAY, "executor.address=head")


def test_without_ray(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(KvexpError, match=r"pip install -e '\.\[ray\]'"):
        job.run(*RAY)
