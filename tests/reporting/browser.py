"""Headless Chromium, driven over its DevTools pipe."""

import json
import os
import subprocess
from contextlib import contextmanager

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# Chromium reads commands from file descriptor 3, and writes responses to 4.
PIPE_WRAPPER = ["sh", "-c", 'exec timeout 120 "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]


class Tab:
    def __init__(self, process):
        self.process = process
        self.events = []
        self.message_id = 0
        self.buffer = b""
        self.session = {}
        target = self.send_command("Target.createTarget", url="about:blank")
        self.session = self.send_command("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.send_command(f"{domain}.enable")

    def send_command(self, method, **params):
        self.message_id += 1
        command = {"id": self.message_id, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(command).encode() + b"\0")
        while (message := self._read_message()).get("id") != self.message_id:
            pass
        assert "error" not in message, message
        return message["result"]

    def _read_message(self):
        while b"\0" not in self.buffer:
            chunk = self.process.stdout.read(1 << 20)
            assert chunk, "Chromium has exited"
            self.buffer += chunk
        text, _, self.buffer = self.buffer.partition(b"\0")
        self.events.append(json.loads(text))
        return self.events[-1]

    def get_events(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]

    def open_page(self, path):
        self.events.clear()
        self.send_command("Page.navigate", url=path.resolve().as_uri())
        while not self.get_events("Page.loadEventFired"):
            self._read_message()

    def evaluate_script(self, expression):
        response = self.send_command("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def press_key(self, key, code):
        for event_type in ("rawKeyDown", "keyUp"):
            self.send_command(
                "Input.dispatchKeyEvent", type=event_type, key=key, windowsVirtualKeyCode=code
            )

    def get_console_events(self):
        return self.get_events(
            "Log.entryAdded",
            "Runtime.exceptionThrown",
            "Runtime.consoleAPICalled",
            "Page.javascriptDialogOpening",
        )

    def get_requested_urls(self):
        urls = [event["request"]["url"] for event in self.get_events("Network.requestWillBeSent")]
        return [url for url in urls if not url.startswith("data:")]


@contextmanager
def open_tab(executable, profile_directory):
    flags = [
        *FLAGS,
        f"--user-data-dir={profile_directory}",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*PIPE_WRAPPER, executable, *flags], **pipes) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
