import pytest
from safetensors.numpy import save_file

from fedserve import ConfigError
from fedserve.config import load_config
from tests.server.harness import fedserve_command, small_model

SERVER = '[server]\nlisten = "127.0.0.1:0"\nhttp = false\n'
RUN = f'{SERVER}[run]\nweights = "initial.safetensors"\n'


@pytest.fixture
def config(tmp_path):
    save_file(small_model(), tmp_path / "initial.safetensors")
    return tmp_path / "server.toml"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{RUN}round = 3", ["'round'", "did you mean 'rounds'", "clients_per_round"]),
        (f'{RUN}rule = "krumm"', ["'krumm'", "trimmed-mean"]),
        (f'{SERVER}[run]\ntask = "mnist"', ["'mnist'", "fashion-mnist-mini"]),
        (f'{RUN}rule = "ensemble"', ["needs validation data"]),
        (f'{RUN}rule = "krum"\nmin_clients = 6', ["at least 7", "min_clients is 6"]),
    ],
)
def test_serve_refuses_a_wrong_config_in_one_line(config, text, words):
    config.write_text(text)
    result = fedserve_command("serve", config)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert all(word in result.stderr.splitlines()[-1] for word in words), result.stderr
    assert not (config.parent / "state/runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{RUN}rounds = -1", "run.rounds: input should be greater than or equal to 0, not -1"),
        (f"{RUN}rounds = true", "run.rounds: needs a number, not true"),
        (f"{RUN}deadline_seconds = nan", "deadline_seconds"),
        (f"{RUN}min_clients = 11", "exceeds clients_per_round = 10"),
        (f'{RUN}optimizer = "adam"', "'fedadam'"),
        (f'{RUN}name = "../up"', "run name '../up' is not allowed"),
        (f'{RUN}best_by = "<b>"', "is no metric's name"),
        (f"{RUN}config = {{ since = 2020-01-01 }}", "only text, finite numbers"),
        ('[server]\nlisten = "7040"', "HOST:PORT"),
        ("[[run]]\n[[run]]", "two runs are named 'default'"),
        ("[run", "not valid TOML"),
        ("#" * 2**21, "larger than the limit"),
    ],
    ids=lambda value: value[-25:],
)
def test_errors_name_their_cause(config, text, message):
    config.write_text(text)
    with pytest.raises(ConfigError) as error:
        load_config(config)
    assert message in str(error.value)


def test_a_file_saved_on_windows_reads_like_a_clean_one(config):
    config.write_text(RUN)
    clean = load_config(config)
    config.write_text(RUN, encoding="utf-8-sig", newline="\r\n")
    assert load_config(config) == clean
    config.write_text(RUN, encoding="utf-16")
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load_config(config)
