"""Real child processes and loopback servers."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def environment(**extra):
    return {**os.environ, "PYTHONPATH": f"{TESTS}:{TESTS.parent}/examples/extension", **extra}


def script(source, name="script.py"):
    Path(name).write_text(textwrap.dedent(source))
    return name


def start(source, *args, **extra):
    return subprocess.Popen(
        [sys.executable, script(source), *map(str, args)],
        env=environment(**extra),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run(source, *args, code=0, **extra):
    return command([sys.executable, script(source), *args], code=code, **extra)


def command(words, code=0, **extra):
    done = subprocess.run(
        list(map(str, words)), env=environment(**extra), capture_output=True, text=True, timeout=300
    )
    assert code is None or done.returncode == code, done.stdout + done.stderr
    return done


def hookbus_command(*words, code=0, **extra):
    return command([BIN / "hookbus", *words], code=code, **extra)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def couriers_of(pid):
    found = []
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error):
            if "hookbus._delivery.child" in child.cmdline():
                found.append(child)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def server(words, port, folder, path="/"):
    def answers():
        assert process.poll() is None, (folder / f"server-{port}.log").read_text()
        with suppress(OSError), urllib.request.urlopen(url + path, timeout=5):
            return True

    url = f"http://127.0.0.1:{port}"
    with (folder / f"server-{port}.log").open("w") as log:
        process = subprocess.Popen(
            list(map(str, words)), cwd=folder, stdout=log, stderr=log, start_new_session=True
        )
    try:
        wait_for(answers, 240)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def mlflow_server(folder, verb="server"):
    port = free_port()
    words = [BIN / "mlflow", verb, "--host", "127.0.0.1", "--port", port, "--workers", 1]
    return server(
        [*words, "--backend-store-uri", f"sqlite:///{folder}/mlflow.db"], port, folder, "/health"
    )


class Relay:
    """Stands between a client and a real server. `mode` is up, down, frozen or slow.

    `lose_reply(request)` says which requests reach the server and get no answer.
    """

    def __init__(self, upstream):
        self.mode, self.lose_reply, self.lost = "up", lambda request: False, 0
        self._upstream = ("127.0.0.1", int(upstream.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.mode = "down"
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                upstream, doomed = socket.create_connection(self._upstream), []
                for ends in ((client, upstream, True), (upstream, client, False)):
                    threading.Thread(target=self._pump, args=(*ends, doomed), daemon=True).start()

    def _pump(self, source, target, is_request, doomed):
        with suppress(OSError):
            while data := source.recv(2**16):
                while self.mode == "frozen":
                    time.sleep(0.05)
                if self.mode == "slow":
                    time.sleep(0.2)
                if is_request and self.lose_reply(data):
                    doomed.append(True)
                if self.mode == "down" or (doomed and not is_request):
                    self.lost += bool(doomed)
                    break
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()
