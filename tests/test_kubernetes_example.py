"""The Kubernetes example holds together, and its commands are ones that embedckpt and Dask accept."""

import re
import tomllib

import yaml

from embedckpt.common.errors import ConflictError, DamagedDataError, RequestError, StorageError
from embedckpt_cli.commands.convert import convert
from tests.paths import ROOT

FOLDER = ROOT / "examples/kubernetes"
FILES = yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
OBJECTS = {
    (each["kind"], each["metadata"]["name"]): each["spec"]
    for name in FILES
    for each in yaml.safe_load_all((FOLDER / name).read_text())
    if "spec" in each
}
JOB, SCHEDULER = OBJECTS["Job", "convert-ranker"], OBJECTS["Deployment", "dask-scheduler"]
WORKER, SERVICE = OBJECTS["Deployment", "dask-worker"], OBJECTS["Service", "dask"]


def container(spec):
    (only,) = spec["template"]["spec"]["containers"]
    return only


def parsed(command, spec, program):
    words = container(spec)["command"] + container(spec)["args"]
    assert words[:2] == program
    return command.make_context(program[1], words[2:]).params


def test_the_commands_parse_and_find_each_other():
    from distributed.cli import dask_scheduler, dask_worker

    client = parsed(convert, JOB, ["embedckpt", "convert"])
    scheduler = parsed(dask_scheduler.main, SCHEDULER, ["dask", "scheduler"])
    worker = parsed(dask_worker.main, WORKER, ["dask", "worker"])
    assert client["resume"] and (client["num_devices"], client["device_kind"]) == (2048, "v6e")
    assert client["scheduler"] == worker["scheduler"] == f"tcp://dask:{scheduler['port']}"
    assert [port["port"] for port in SERVICE["ports"]] == [int(scheduler["port"])]
    assert SERVICE["selector"] == SCHEDULER["template"]["metadata"]["labels"]
    for spec in (JOB, WORKER):
        assert [mount["mountPath"] for mount in container(spec)["volumeMounts"]] == [str(client["scratch"])]


def test_only_passing_failures_are_retried():
    rules = [rule for rule in JOB["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    actions = {code: rule["action"] for rule in rules for code in rule["onExitCodes"]["values"]}
    kinds = {RequestError: "FailJob", DamagedDataError: "FailJob", ConflictError: "Count", StorageError: "Count"}
    assert actions == {kind.exit_code: action for kind, action in kinds.items()}
    assert {rule["onExitCodes"]["containerName"] for rule in rules} == {container(JOB)["name"]}
    assert JOB["template"]["spec"]["restartPolicy"] == "Never"


def test_the_image_is_made_of_files_and_an_extra_that_exist():
    text = (FOLDER / "Dockerfile").read_text()
    copied = [name for line in re.findall(r"(?m)^COPY (.*) \S+$", text) for name in line.split()]
    assert "pyproject.toml" in copied and all((ROOT / name).exists() for name in copied)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert re.search(r'pip install .*"/src\[(\w+)\]"', text)[1] in extras
