import pytest

from distrib.commands.train_options import config_of, experiment_names, train_options
from distrib.models import registry
from distrib.tuning.space import search_space


@pytest.mark.parametrize("name", experiment_names())
def test_a_preset_composes_to_what_its_name_says(name):
    options = train_options({"experiment": name})
    assert name.partition("_")[2] == f"{options.method.name}_{options.backbone.name}"


@pytest.mark.parametrize("method", sorted(set(registry.method_names()) - {"popular"}))
def test_a_method_has_a_space_that_its_options_accept(method):
    defaults = train_options({"method": method})
    assert search_space(defaults, config_of(defaults), fixed={})
