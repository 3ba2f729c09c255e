import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

import fedserve
from fedserve.access.certificates import certify
from fedserve.access.enrolment import enrol, revoke
from fedserve.access.files import operator_path
from fedserve.access.members import read_members
from fedserve.errors import ConfigError, FedserveError
from fedserve.wire.credentials import Credentials
from tests.ops.harness import cli, consortium


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working directory of an operator who has written a config."""
    config = '[server]\nlisten = "0.0.0.0:7100"\n[run]\nname = "hearts"\ntask = "heart-disease"\n'
    (tmp_path / "fedserve.toml").write_text(config)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_file_holds_all_that_a_site_needs_and_the_server_only_a_hash(home):
    cli("certify", "FL.example.org", "10.0.0.7")
    cli("enrol", "site-a", "--examples", 300)
    credentials = Credentials.load("site-a.json")
    assert (credentials.name, credentials.address) == ("site-a", "fl.example.org:7100")
    assert credentials.ca == (home / "state/access/ca.pem").read_text()
    assert credentials.token not in repr(credentials)
    (member,) = json.loads(cli("sites", "--json"))["members"]
    assert (member["runs"], member["examples"]) == (["hearts"], 300)
    for path in [home / "site-a.json", home / "state", *(home / "state").rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
    assert not any(credentials.token in path.read_text() for path in home.glob("state/access/*"))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        *(((name,), "not allowed") for name in ("<b>", "../x", "a/b", "a\nb", "=1+1", "x" * 200)),
        (("new", "taken"), "enrolled already"),
        (("new", "TAKEN"), "too like"),
        (("new", "new"), "twice"),
        (("Operator",), "kept for the server"),
        (("new", "notes"), "exists already"),
        (("new", "--run", "../x"), "not allowed"),
        (("new", "--address", "elsewhere.example.org:1"), "does not name"),
        (("new", "--operator", "--run", "hearts"), "every run"),
    ],
)
def test_a_refused_enrolment_changes_nothing(home, arguments, complaint):
    cli("certify", "fl.example.org")
    cli("enrol", "taken")
    (home / "notes.json").write_text("{}")
    before = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    with pytest.raises(ConfigError, match=complaint):
        cli("enrol", *arguments)
    assert {path: path.read_bytes() for path in home.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (("enrol", "a"), "fedserve certify HOST"),
        (("certify",), "not a name that sites can dial"),
        (("certify", "host:7040"), "without a port"),
        (("enrol", "a", "--state", "fresh"), "--run NAME or --all-runs"),
        (("revoke", "a"), "nobody is enrolled"),
        (("status",), "no server has run"),
        (("status", "missing.toml"), "cannot read"),
    ],
)
def test_a_step_out_of_order_names_the_fix(home, arguments, complaint):
    with pytest.raises(FedserveError, match=complaint):
        cli(*arguments)


def test_enrolments_at_the_same_moment_are_all_kept(tmp_path):
    sites = [f"site-{index}" for index in range(12)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda s: enrol(tmp_path, [s], "localhost:1", tmp_path, runs=None), sites))
    assert set(read_members(tmp_path)) == set(sites)


def test_the_operators_token_lasts_until_it_is_revoked(tmp_path):
    def token_after_a_start():
        with consortium(tmp_path, enrolled=False) as group:
            assert group.run_status()["state"] == "running"
            return Credentials.load(operator_path(group.state_dir)).token

    first = token_after_a_start()
    assert token_after_a_start() == first
    revoke(tmp_path / "state", "operator")
    assert token_after_a_start() != first
    assert stat.S_IMODE(operator_path(tmp_path / "state").stat().st_mode) == 0o600


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_credentials_saved_again_on_windows_are_the_same(tmp_path, encoding):
    certify(tmp_path, [])
    (file,) = enrol(tmp_path, ["zürich"], "localhost:1", tmp_path, runs=None)
    clean = Credentials.load(file)
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert Credentials.load(file) == clean


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda text: text[:150], "not a credentials file"),
        (lambda text: "[]", "not a credentials file"),
        (lambda text: "[" * 60_000, "not a credentials file"),
        (lambda text: text.replace('"a"', "5"), "not a credentials file"),
        (lambda text: text.replace(": 1,", ": 2,"), "upgrade fedserve"),
        (
            lambda text: text.replace("-----\\nMII", "-----\\n"),
            "CA in these credentials is damaged",
        ),
    ],
)
def test_damaged_credentials_are_refused_without_showing_the_token(tmp_path, damage, complaint):
    certify(tmp_path, [])
    (file,) = enrol(tmp_path, ["a"], "localhost:1", tmp_path, runs=None)
    token = Credentials.load(file).token
    file.write_text(damage(file.read_text()))
    with pytest.raises(ConfigError, match=complaint) as caught:
        fedserve.Client(credentials=file)
    assert token not in str(caught.value)
