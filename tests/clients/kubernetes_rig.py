"""A namespace of the cluster of `scripts/cluster`, set up from deploy/ as docs/kubernetes.md says."""

import json
import os
import subprocess
from pathlib import Path

from conftest import PATIENCE, ROOT, Abroad, eventually

CLUSTER = Path(os.environ["CLUSTER"])
SANDBOXES = "app.kubernetes.io/component=sandbox"


class Space(Abroad):
    """marcot runs as a user who has only the Role `marcot`, and kubectl as the cluster's administrator."""

    def __init__(self, name, directory):
        self.name, self.directory = name, directory
        env = {
            "MARCOT_BACKEND": "namespace",
            "KUBECONFIG": str(CLUSTER / "user"),
            "MARCOT_ON": "kubernetes",
            "MARCOT_KUBERNETES_NAMESPACE": name,
        }
        super().__init__(directory, env)
        self.kubectl("create", "namespace", name)
        keys = [
            f"--from-literal={key}={value}" for key, value in os.environ.items() if key.startswith("AWS_")
        ]
        self.kubectl("create", "secret", "generic", "marcot-s3", *keys)
        self.kubectl("create", "rolebinding", "user", "--role=marcot", "--user=user")
        self.install("kubernetes", configMapGenerator=[self.remote(f"s3://marcot/{name}")])
        eventually("Pods can be made", lambda: self.get("serviceaccounts"))

    @staticmethod
    def remote(url):
        return {"name": "marcot", "behavior": "merge", "literals": [f"remote={url}"]}

    def install(self, part, image="localhost/marcot:test", **more):
        name, tag = image.rsplit(":", 1)
        overlay = {
            "namespace": self.name,
            "resources": [os.path.relpath(ROOT / "deploy" / part, self.directory)],
            "images": [{"name": "marcot", "newName": name, "newTag": tag}],
        }
        (self.directory / "kustomization.yaml").write_text(json.dumps(overlay | more))
        self.kubectl("apply", "--kustomize", self.directory)

    def kubectl(self, *words):
        command = ["kubectl", "--namespace", self.name, *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout

    def get(self, kinds, *words):
        return json.loads(self.kubectl("get", kinds, "--output=json", *words))["items"]

    def pod(self, sandbox):
        (pod,) = self.get(
            "pods", f"--selector=job-name=sandbox-{sandbox}", "--field-selector=status.phase=Running"
        )
        return pod

    def leftovers(self):
        return [it["metadata"]["name"] for it in self.get("pods,jobs,secrets", f"--selector={SANDBOXES}")]

    def becomes_empty(self):
        eventually("nothing is left", lambda: not self.leftovers())

    def pushed(self, sandbox):
        """Waits until the remote has the sandbox's head."""
        head = self.data("inspect", sandbox)["head"]
        eventually(
            "it is pushed", lambda: self.data("fetch", f"s3://marcot/{self.name}", sandbox)["heads"] == [head]
        )

    def kill_pod(self, sandbox):
        """Ends its marcot with no chance to push, as a node's failure would."""
        pod = self.pod(sandbox)["metadata"]["name"]
        kill = "(sleep 0.2; kill -KILL -1) >/dev/null 2>&1 &"
        self.kubectl("exec", pod, "--", "setpriv", "--reuid", "1000", "sh", "-c", kill)
        running = ["--field-selector=status.phase=Running"]
        eventually(
            "it has ended", lambda: pod not in [it["metadata"]["name"] for it in self.get("pods", *running)]
        )
