import re
import tomllib
from pathlib import Path

import pytest

from fedserve.config import Config, Limits, OptimizerConfig, RunConfig, ServerConfig

MANUAL = (Path(__file__).parents[2] / "docs/operating.md").read_text()


@pytest.mark.parametrize("table", [ServerConfig, Limits, RunConfig, OptimizerConfig])
def test_the_reference_has_every_key(table):
    reference = MANUAL.partition("## Configuration")[2]
    assert [key for key in table.model_fields if f"`{key}`" not in reference] == []


def test_the_first_config_is_valid():
    text = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
    assert Config.parse(tomllib.loads(text)).run[0].name == "hearts"
