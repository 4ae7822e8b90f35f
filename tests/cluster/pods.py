"""Runs a workload's container as a plain process, from what the API server has stored.

Each mount becomes a folder, and its path is replaced wherever the pod or its files name it.
"""

import base64
import os
import re
import subprocess
from pathlib import Path

from tests.support.processes import FLEETCTL, Process, library_env, program


class LocalPod(Process):
    """`changes` is more text to replace, such as addresses, which must all become loopback."""

    def __init__(self, kubernetes, workload, folder, changes, *, node="", env=None, port=None):
        self._kubernetes, self._namespace = kubernetes, workload["metadata"]["namespace"]
        pod = workload["spec"]["template"]["spec"]
        (self.container,) = pod["containers"]
        mounts = {each["name"]: each["mountPath"] for each in self.container["volumeMounts"]}
        self._changes = {path: str(folder / name) for name, path in mounts.items()} | changes
        for volume in pod["volumes"]:
            (folder / volume["name"]).mkdir(parents=True, exist_ok=True)
            for name, text in self._files(volume).items():
                (folder / volume["name"] / name).write_text(text)
        own = {
            each["name"]: self._moved(each["value"]) if "value" in each else node
            for each in self.container.get("env", ())
        }
        words = [*self.container.get("command", ()), *self.container.get("args", ())]
        command = [*(() if "command" in self.container else FLEETCTL), *map(self._moved, words)]
        tools = [str(Path(program(name)).parent) for name in ("mosquitto", "mosquitto_passwd")]
        own |= library_env() | {"PATH": os.pathsep.join([os.environ["PATH"], *tools])}
        command = [*self._with_its_capabilities(), *command]
        super().__init__(command, folder / "log", env=own | (env or {}), port=port)

    def _with_its_capabilities(self):
        """The agent's are all that it is left with, where the tests run as root."""
        added = self.container["securityContext"]["capabilities"].get("add", ())
        kept = "".join(f",+{name.lower()}" for name in added)
        return ["setpriv", "--no-new-privs", f"--bounding-set=-all{kept}"] * bool(
            added and not os.getuid()
        )

    def _moved(self, text):
        pattern = "|".join(map(re.escape, self._changes))
        return re.sub(pattern, lambda found: self._changes[found[0]], text)

    def _files(self, volume):
        if config := volume.get("configMap"):
            data = self._kubernetes.get("configmap", config["name"], "-n", self._namespace)["data"]
            return {name: self._moved(text) for name, text in data.items()}
        files = {}
        for source in volume.get("projected", {"sources": [volume]})["sources"] or ():
            if secret := source.get("secret"):
                name = secret.get("name") or secret["secretName"]
                data = self._kubernetes.get("secret", name, "-n", self._namespace)["data"]
                for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                    files[item["path"]] = base64.b64decode(data[item["key"]]).decode()
        return files

    def passes(self, probe):
        """Tell whether a probe that runs a command succeeds."""
        command = self.container[probe]["exec"]["command"]
        return not subprocess.run(
            command, env=os.environ | self.env, capture_output=True
        ).returncode
