"""The recipe's commands, under the image's restrictions and in a network of their own."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from fedserve.config import load_config
from tests.docs.test_recipes import blocks

DEPLOY = Path(__file__).parents[2] / "deploy"
IMAGE = (DEPLOY / "Containerfile").read_text().replace("\\\n", "")
COMPOSED = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["fedserve"]
STATEFUL_SET, *SERVICES = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
POD = STATEFUL_SET["spec"]["template"]["spec"]

SITE = """
import sys, fedserve, fedserve.tasks.fashion_mnist as task
with fedserve.Client(credentials=sys.argv[1]) as client:
    round_ = client.receive(task.make_mini_task().model)
    round_.submit(1, round_.update() + 0.001)
"""


def instruction(name):
    return re.findall(rf"^{name} (.*)", IMAGE, re.M)[-1]


def test_the_files_agree_on_the_user_the_ports_and_what_may_be_written():
    server, (container,) = load_config(DEPLOY / "config/fedserve.toml").server, POD["containers"]
    ports = [address.rpartition(":")[2] for address in (server.listen, server.http)]
    assert (
        ports == instruction("EXPOSE").split() == [x.rpartition(":")[2] for x in COMPOSED["ports"]]
    )
    assert ports == [str(port["containerPort"]) for port in container["ports"]]
    assert sorted(str(x["port"]) for service in SERVICES for x in service["spec"]["ports"]) == ports
    assert COMPOSED["ports"][1].startswith("127.0.0.1:"), "the HTTP port has no TLS"
    assert instruction("USER") == "{runAsUser}:{runAsGroup}".format(**POD["securityContext"])
    assert COMPOSED["read_only"] and container["securityContext"]["readOnlyRootFilesystem"]
    writable = {x["mountPath"] for x in container["volumeMounts"] if not x.get("readOnly")}
    assert writable == {"/tmp", instruction("WORKDIR")} and str(server.state_dir.parent) in writable


@pytest.mark.heavy
def test_the_recipe_works_with_no_privilege_and_a_read_only_root(tmp_path):
    run = re.findall(r"^docker compose run --rm fedserve (.*)", blocks("Deploy", "sh"), re.M)
    first_start = POD["initContainers"][0]["args"][0]
    serve = " ".join(json.loads(instruction("ENTRYPOINT")) + json.loads(instruction("CMD")))
    script = f"""
        export {instruction("ENV").replace("/opt/fedserve/bin", str(Path(sys.executable).parent))}
        trap 'kill $(jobs -p)' EXIT
        soon() {{ for _ in $(seq 400); do "$@" 2>/dev/null && return; sleep 0.25; done; false; }}
        echo "user $(id -u)"
        touch {DEPLOY}/probe 2>&1 || true
        {"; ".join(f"fedserve {arguments}" for arguments in run)}
        {first_start}
        {serve} & server=$!
        prometheus --config.file={DEPLOY}/prometheus.yml --storage.tsdb.path=/tmp/metrics \\
            --web.listen-address=127.0.0.1:9090 2>/dev/null &
        soon {subprocess.list2cmdline(COMPOSED["healthcheck"]["test"][1:])}
        for site in outbox/*.json; do python -c '{SITE}' $site & sites="$sites $!"; done
        wait $sites
        fedserve status
        query='http://127.0.0.1:9090/api/v1/query?query=up==1'
        soon python -c "import urllib.request as r; assert b':7041' in r.urlopen('$query').read()"
        kill $server; wait $server
        echo scraped and stopped
    """
    assert shutil.which("prometheus") and len(run) == 2
    namespaces = ["unshare", "--map-root-user", "--mount", "--net", "--pid", "--kill-child"]
    confined = ["bash", Path(__file__).with_name("confined.sh"), tmp_path, DEPLOY / "config"]
    command = [*namespaces, *confined, "bash", "-ec", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=170)
    for words in (
        "user 10001",
        "Read-only file system",
        "enrolled sites only",
        "scraped and stopped",
    ):
        assert words in result.stdout, result.stderr
    assert re.search(r"round 1 (committed|abandoned|is being aggregated)", result.stdout)
