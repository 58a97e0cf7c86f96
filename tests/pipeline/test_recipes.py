import pytest

from labelfleet import UserError
from labelfleet.orchestrator.config.loading import BUILT_IN, load_recipe, parse_settings, to_yaml


@pytest.mark.parametrize("name", ["default", "best", "fast", "paper", "ecc"])
def test_a_recipe_survives_being_written_and_read(name, tmp_path):
    recipe = load_recipe(name)
    (tmp_path / "copy.yaml").write_text(to_yaml(recipe))
    again = load_recipe(tmp_path / "copy.yaml")
    assert again.model_dump(exclude={"method"}) == recipe.model_dump(exclude={"method"}) | (
        {"merge": again.merge}  # which disjoint clusters do not use
    )
    assert (BUILT_IN / f"{name}.yaml").exists()


def test_settings_are_typed():
    recipe = load_recipe("paper", parse_settings(["head.learning_rate=1e-4", "threshold=null"]))
    assert (recipe.head.learning_rate, recipe.threshold, recipe.features.size) == (1e-4, None, 800)
    assert load_recipe("default", parse_settings(["features.backbone=a, b"])).features.backbone == (
        "a",
        "b",
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("head.loss=bce", "no effect.*head.kind=dense"),
        ("pooling.window=16", "no effect.*head.kind=conv"),
        ("merge=majority", "no effect.*redundant"),
        ("chains.count=3", "no effect.*method=ecc"),
        ("clusters.cuont=3", "did you mean clusters.count"),
        ("clusters.count=0", "clusters.count cannot be 0"),
        ("head.kind=tree", "'kernel', 'dense' or 'conv'"),
        ("head=dense", "did you mean head.kind"),
        ("optimize=accuracy", "samples_f1"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(setting, message):
    with pytest.raises(UserError, match=message):
        load_recipe("default", parse_settings([setting]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold keys"),
        ("seed: 1\nseed: 2", "stands twice"),
        ("seed: [", "not valid YAML"),
        ("seed: 2024-13-45", "not valid YAML"),
        pytest.param("seed: " + "[" * 5000 + "]" * 5000, "nests", id="deep lists"),
        pytest.param("{a: " * 5000 + "1" + "}" * 5000, "nests", id="deep keys"),
        ("head: &a {head: *a}", "aliases"),
        pytest.param(
            "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "aliases",
            id="doubling aliases",
        ),
    ],
)
def test_a_bad_file_is_refused(text, message, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "recipe.yaml")
