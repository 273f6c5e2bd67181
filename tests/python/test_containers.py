"""What can be checked of examples/containers without a container engine."""

import subprocess
import sys

import dockerfile
import kubernetes_validate
import pytest
import yaml
from support import PATIENCE, PROGRAMS, ROOT

FOLDER = ROOT / "examples/containers"
INSTRUCTIONS = dockerfile.parse_file(str(FOLDER / "Dockerfile"))
MANIFESTS = {path.stem: yaml.safe_load(path.read_text()) for path in FOLDER.glob("*.yaml")}


def arguments_of(command):
    return [line.value for line in INSTRUCTIONS if line.cmd.upper() == command and not line.flags]


def test_the_dockerfile_copies_files_that_exist():
    assert len(arguments_of("COPY")) == 3
    assert all((ROOT / source).exists() for source, _ in arguments_of("COPY"))


@pytest.mark.parametrize("name", ["daemonset", "client-pod"])
def test_the_manifests_fit_the_schemas(name):
    kubernetes_validate.validate(MANIFESTS[name], kubernetes_validate.latest_version(), strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**MANIFESTS[name], "sepc": {}}, kubernetes_validate.latest_version(), strict=True)


def test_the_pods_program_works_with_the_images_daemon(tmp_path_factory, monkeypatch):
    daemon, client = MANIFESTS["daemonset"]["spec"]["template"]["spec"], MANIFESTS["client-pod"]["spec"]
    (folder,) = {volume["hostPath"]["path"] for volume in daemon["volumes"] + client["volumes"]}
    (mount,) = client["containers"][0]["volumeMounts"]
    assert mount["mountPath"] == folder
    assert ("TENSORD_SOCKET", f"{folder}/tensord.sock") in [value[:2] for value in arguments_of("ENV")]

    monkeypatch.setenv("TENSORD_SOCKET", str(tmp_path_factory.mktemp("run") / "socket"))
    in_checkout = {target: ROOT / source for source, target in arguments_of("COPY")}
    ((program, *arguments),) = arguments_of("CMD")
    with subprocess.Popen([PROGRAMS / program, *(in_checkout.get(word, word) for word in arguments)]) as served:
        try:
            command = [sys.executable, *client["containers"][0]["command"][1:]]
            assert subprocess.check_output(command, text=True, timeout=2 * PATIENCE) == "499500\n"
            program, *arguments = daemon["containers"][0]["readinessProbe"]["exec"]["command"]
            subprocess.run([PROGRAMS / program, *arguments], check=True)
        finally:
            served.terminate()
    assert served.returncode == 0
