"""From YAML to a checked recipe."""

import json

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from recipe_helpers import IRIS, write

import keras_bookopt as bookopt
from keras_bookopt.recipe import components, document, layering
from keras_bookopt.recipe.loading import Recipe


def written(path):
    return Recipe(path, allow_code=True).written(components.parse("loss", "mse", ()))


def optimizer_of(recipe, phase=0):
    return recipe.phases[phase].optimizer.build()


@pytest.mark.parametrize("name", ["adam", "keras.adam"])
@pytest.mark.parametrize(
    ("text", "value"), [("1e-3", 0.001), ("1.0e3", 1000), ("1", 1), (".5", 0.5)]
)
def test_numbers_as_people_write_them(tmp_path, name, text, value):
    path = write(tmp_path, IRIS.replace("adam", f"{{{name}: {{learning_rate: {text}}}}}"))
    assert float(optimizer_of(Recipe(path)).learning_rate) == pytest.approx(value)


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-(10**9), 10**9)
        | st.floats(allow_nan=False, allow_infinity=False),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("abc_", min_size=1), inner),
        max_leaves=10,
    )
)
def test_plain_data_reads_back(value):
    for text in (json.dumps(value), yaml.safe_dump(value)):
        assert document.parse_argument(text, "text").plain() == value


@pytest.mark.parametrize(
    "saved",
    [
        IRIS.replace("\n", "\r\n").encode("utf-8-sig"),
        IRIS.encode("utf-16"),
        IRIS.upper().encode(),
        f"---\n# A title\n\n{IRIS}\n\n---\n".encode(),
        IRIS.replace("dense: 8", "Dense: {Units: 8e0}").replace("epochs: 2", "epochs: 02").encode(),
        IRIS.replace("  epochs: 2", "  <<: {epochs: 2, optimizer: sgd}").encode(),
    ],
)
def test_other_ways_of_saving_give_the_same_recipe(tmp_path, saved):
    (tmp_path / "saved.yaml").write_bytes(saved)
    assert written(tmp_path / "saved.yaml") == written(write(tmp_path))


def nested(depth):
    return "{repeat: {times: 10, layers: [" * depth + "relu" + "]}}" * depth


ALIASES = (
    "[&a0 [1, 1, 1, 1], " + ", ".join(f"&a{i + 1} [*a{i}, *a{i}, *a{i}]" for i in range(30)) + "]"
)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("  epochs: 2", "  epochs: 2\n  epochs: 3", 9, "'epochs' is given twice, first at .*:8"),
        ("epochs", "epoch", 8, "Did you mean 'epochs'"),
        ("model", "modle", 3, "Did you mean 'model'"),
        ("train:\n", "train:\n  seed: 1\n", 7, "top level"),
        ("  epochs", "epochs", 8, "belongs under `train`"),
        ("epochs: 2", "epochs: 0", 8, "`epochs`: should be greater than or equal to 1"),
        ("epochs: 2", "epochs: yes", 8, "a number is needed"),
        ("  epochs: 2", "  shuffle: no", 6, "`epochs` is missing"),
        ("adam", "adma", 7, "Did you mean 'adam'"),
        ("adam", "{momentum: 0.9}", 7, "by name"),
        ("adam", "{adam: {learning_rat: 1}}", 7, "Did you mean 'learning_rate'"),
        ("adam", "{adam: {learning_rate: 0,001}}", 7, "decimals with a point"),
        ("adam", "\n    adam:\n      learning_rate: 0,001", 9, "a number such as"),
        ("adam", "{adam: {global_clipnorm: 0}}", 7, "global_clipnorm=0"),
        ("dense: 8", "dens: 8", 4, "Did you mean 'dense'"),
        ("dense: 8", "dense: -8", 4, "-8"),
        ("dense: 8", "dense:\n    units: 8", 4, "indented further"),
        ("dense: 8", "dense: {units: 8, activation: relo}", 4, "Did you mean 'relu'"),
        ("dense: 8", "dense: {units: 8, use_bias: nope}", 4, "true or false"),
        ("dense: 8", "dense: {units: 8, kernel_initializer: he_norml}", 4, "'he_normal'"),
        ("dense: 8", "conv2d: 8", 4, "needs `kernel_size`"),
        ("dense: 8", "conv2d: {filters: 8, kernel_size: 3}", 4, r"shape \(4,\).*reshape"),
        ("dense: 8", "dense: 1e9", 4, "at most 500,000,000 weights"),
        (
            "dense: 8",
            "dense: {units: 8, kernel_constraint: {max_norm: {axis: 3}}}",
            4,
            "constraint",
        ),
        ("dense: 8", "embedding: {input_dim: 5, output_dim: 2}", 4, "from 0 to 4.*with fractions"),
        ("adam", "{keras.adam: {learning_rate: -1}}", 7, "at least 0"),
        ("adam", "{lbfgs: {learning_rate: 1}}", 7, "no argument 'learning_rate'"),
        ("epochs: 2", "epochs: 2\n  resample_every: 5", 9, "residuals.points"),
        ("epochs: 2", "epochs: 2\n  reduce_lr_on_plateau: {patience: five}", 9, "a number"),
        ("classification", "regression\nloss: poisson", 2, "output is linear"),
        ("dataset: iris", "python: data.py:load", 2, "--allow-code"),
        ("relu", "normalization", 5, "adapt"),
        ("relu", "dropout: 0.2", 5, "keep_prob"),
        ("relu", "dropout: {rate: 0.2}", 5, "keep_prob"),
        ("relu", "repeat: {time: 2, layers: [relu]}", 5, "Did you mean 'times'"),
        ("relu", "lambda: {function: print}", 5, "runs or loads code"),
        ("relu", "keras.TFSMLayer: some/folder", 5, "runs or loads code"),
        ("relu", "os.system: ls", 5, "unknown layer"),
        ("relu", "activation: os.system", 5, "unknown activation"),
        ("relu", "time_distributed: {layer: {lambda: print}}", 5, "runs or loads code"),
        ("relu", "dense: {units: 1, dtype: {class_name: system, module: os}}", 5, "import a class"),
        ("relu", "string_lookup: {vocabulary: words.txt}", 5, "may not read files"),
        ("relu", "!!python/object/apply:print [1]", 5, "plain values"),
        ("relu", nested(9), 5, "at most 2,000 layers"),
        ("relu", "[" * 5000, 5, "at most 40 levels"),
        ("relu", ALIASES, 5, "at most 20,000 values"),
        ("relu", "&loop [*loop]", 5, "no complete value"),
        ("  - relu", "\t- relu", 5, "tab"),
        ("task: ", "```yaml\ntask: ", 1, "backtick"),
        ("task: ", "task:\xa0", 2, "no-break space"),
        ("iris}", "iris", 3, "invalid YAML.*from line 2"),
        ("iris", "irsi", 2, "Did you mean 'iris'"),
        ("iris", "iris, arrays: a.npz", 2, "exactly one"),
        ("iris", "iris, validation: 20", 2, "less than 1"),
        ("{dataset: iris}", "iris", 2, "takes a mapping"),
        ("iris", "diabetes", 1, "task: regression"),
        ("model:", "loss: binary_crossentropy\nmodel:", 3, "for two classes"),
        ("model:", "metrics: [f1_score]\nmodel:", 3, "average: macro"),
        ("epochs: 2", "epochs: 2\n  freeze: dense1", 9, "Did you mean 'dense_1'"),
        ("epochs: 2", "epochs: 2\n  early_stopping: {monitor: val_acc}", 9, "val_accuracy"),
        (
            "adam",
            "{sgd: {learning_rate: {cosine_decay: {initial_learning_rate: 1, decay_steps: 9}}}}\n"
            "  reduce_lr_on_plateau: true",
            8,
            "follows CosineDecay",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_is_reported_with_its_file_and_line(tmp_path, old, new, line, message):
    assert old in IRIS
    with pytest.raises(bookopt.InputError, match=rf"recipe\.yaml:{line}: .*{message}"):
        bookopt.check(write(tmp_path, IRIS.replace(old, new)))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "a mapping"), (b"task: caf\xe9", "UTF-8"), (b"#" * 200_000, "at most 100,000 bytes")],
    ids=["empty", "latin-1", "huge"],
)
def test_files_that_are_not_recipes(tmp_path, content, message):
    (tmp_path / "recipe.yaml").write_bytes(content)
    with pytest.raises(bookopt.InputError, match=message):
        Recipe(tmp_path / "recipe.yaml")


@settings(max_examples=150)
@given(
    key=st.sampled_from(
        [
            "seed",
            "task",
            "data",
            "data.dataset",
            "model",
            "model.0",
            "model.0.dense",
            "model.1.repeat",
            "loss",
            "metrics",
            "train",
            "train.0",
            "train.optimizer",
            "train.optimizer.adam.learning_rate",
            "train.freeze",
            "extends",
            "train.early_stopping",
            "train.batch_size",
            "initialize",
        ]
    ),
    value=st.sampled_from(
        ["", "0", "-1.5", "true", "x", "[]", "[[]]", "{}", "{a: 1}", "[1, x]", "{"]
    ),
)
def test_any_value_anywhere_is_accepted_or_explained(tmp_path_factory, key, value):
    path = write(tmp_path_factory.getbasetemp(), name="anything.yaml")
    try:
        outcome = bookopt.check(path, [f"{key}={value}"])
    except bookopt.InputError as error:
        outcome = str(error)
    assert outcome.startswith(("Rows:", f"'{key}={value}': ", str(path)))


def test_extends_merges_mappings_and_replaces_components(tmp_path):
    base = IRIS.replace("adam", "{adam: {beta_1: 0.5}}").replace(
        "dataset: iris", "arrays: a.npz, test: 0.1"
    )
    write(tmp_path, base, "shared/base.yaml")

    def heir(text):
        return Recipe(write(tmp_path, f"extends: shared/base.yaml\n{text}"))

    tuned = heir("train: {optimizer: {adam: {beta_2: 0.6}}}")
    assert (optimizer_of(tuned).beta_1, optimizer_of(tuned).beta_2) == (0.5, 0.6)
    assert tuned.settings.data.arrays == str(tmp_path / "shared" / "a.npz")
    other = heir("train: {optimizer: {sgd: {}}}\ndata: {dataset: wine}")
    assert type(optimizer_of(other)) is bookopt.optimizers.SGD
    assert (other.settings.data.arrays, other.settings.data.test) == (None, 0.1)


def test_a_fault_in_a_base_is_reported_there(tmp_path):
    write(tmp_path, IRIS.replace("relu", "rleu"), "base.yaml")
    with pytest.raises(bookopt.InputError, match=r"base\.yaml:5"):
        Recipe(write(tmp_path, "extends: base.yaml"))
    with pytest.raises(bookopt.InputError, match="circle"):
        Recipe(write(tmp_path, "extends: recipe.yaml"))


def test_extends_on_the_command_line_replaces_the_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, IRIS + "threads: 1", "recipes/first.yaml")
    write(tmp_path, IRIS.replace("iris", "wine") + "seed: 4", "second.yaml")
    path = write(tmp_path, "extends: first.yaml\ntrain: {epochs: 9}", "recipes/recipe.yaml")
    chosen = Recipe(path, ["seed=5", "extends=second.yaml"]).settings
    assert (chosen.data.dataset, chosen.threads) == ("wine", None)
    assert (chosen.train[0].epochs, chosen.seed) == (9, 5)
    assert Recipe("recipes/first.yaml", ["extends=second.yaml"]).settings.seed == 4
    assert Recipe(write(tmp_path, IRIS + "extends: second.yaml"), ["extends="]).settings.seed == 0


def test_aliases_are_expanded_and_count_towards_the_nesting_limit():
    assert document.parse_argument("[&a [1], *a, &a 2, *a]", "text").plain() == [[1], [1], 2, 2]
    deep = "[" * 30 + "{}" + "]" * 30
    with pytest.raises(bookopt.InputError, match="at most 40 levels"):
        document.parse_argument(f"[&a {deep}, {deep.replace('{}', '*a')}]", "text")


@pytest.mark.parametrize("name", ["1.10", "007", "1e3", "no", "On", "1_000", "+5"])
def test_the_name_of_a_column_or_a_file_counts_as_typed(tmp_path, name):
    write(tmp_path, IRIS, name)
    keys = f"table: {name}, target: {name}, sheet: {name}, ignore: [None, {name}], id: null"
    path = write(tmp_path, f"extends: {name}\ndata: {{{keys}}}")
    recipe = Recipe(path, [f"data.order_by={name}"])
    stored = write(tmp_path, yaml.safe_dump(recipe.written(None)), "stored.yaml")
    for data in (recipe.settings.data, Recipe(stored).settings.data):
        assert (data.table, data.sheet, data.order_by) == (str(tmp_path / name), name, name)
        assert (data.target, data.ignore, data.id) == ([name], ["None", name], None)


def test_overrides(tmp_path):
    changes = [
        "seed=3",
        "train.0.epochs=7",
        "train.optimizer.keras.sgd.momentum=0.5",
        "model.0.dense=3",
    ]
    recipe = Recipe(write(tmp_path), [*changes, "train.batch_size=full"])
    assert (recipe.settings.seed, recipe.phases[0].settings.epochs) == (3, 7)
    assert optimizer_of(recipe).momentum == 0.5
    assert next(iter(recipe.layers)).build().units == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["epochs"], "KEY=VALUE"),
        (["extends=digts"], "'extends=digts': .*Did you mean 'digits'"),
        (["extends.task=x"], "takes one recipe"),
        (["data.extends=digits"], "top level"),
        (["train.epoch=1"], "'train.epoch=1': .*'epochs'"),
        (["model.0.dense.activation=relu"], "would drop `dense: 8`"),
        (["model.5=relu"], "from 0 to 1"),
        (["train.optimizer.learning_rate=1"], "optimizer.adam.learning_rate"),
        (["train=[{epochs: 1}, {epochs: 2}]", "train.epochs=3"], "train.0.epochs"),
    ],
)
def test_bad_overrides(tmp_path, overrides, message):
    with pytest.raises(bookopt.InputError, match=message):
        Recipe(write(tmp_path), overrides)


def test_the_json_schema_accepts_our_recipes_and_catches_misspellings():
    schema = json.loads(json.dumps(bookopt.json_schema(), allow_nan=False))
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for path in layering.shipped().values():
        validator.validate(document.read(path).plain())
        validator.validate(written(path))
    validator.validate({"extends": "digits", "train": {"batch_size": 8}})
    for old, new in [
        ("dense", "dens"),
        ("adam", "{adam: {lr: 1}}"),
        ("epochs", "epoch"),
        ("relu", "lambda"),
    ]:
        assert not validator.is_valid(yaml.safe_load(IRIS.replace(old, new)))
