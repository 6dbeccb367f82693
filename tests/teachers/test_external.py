"""Files, functions and stored answers teach what the same Keras model does."""

import hashlib
import sys
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import (
    CLASSES,
    assert_close,
    chain,
    cnn,
    compiled,
    feature,
    fit,
    from_logits,
    integers,
    logs_of,
    mirrored,
    mlp,
    normal,
    text_model,
    texts,
)
from keras import layers
from scipy.special import log_softmax
from sklearn.ensemble import HistGradientBoostingClassifier

import keras_kd as kd
from keras_kd.teachers import File, Function, Stored

X, Y = normal(24, 6), integers(CLASSES, 24)
FILES = {"keras": None, "onnx": "onnx", "tflite": "litert", "saved": "tf_saved_model"}
KINDS = [*FILES, "function", "stored"]


def written(model, path):
    format = FILES[path.suffix[1:]]
    model.export(str(path), format, verbose=False) if format else model.save(path)
    return path


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """Each kind of `mlp(1)`, with the `x` that it needs."""
    folder, model = tmp_path_factory.mktemp("teachers"), mlp(1)
    model(X)
    found = {kind: (written(model, folder / f"teacher.{kind}"), X) for kind in FILES}
    stored = Stored("answers"), {"rows": X, "answers": model(X).numpy()}
    return found | {"function": (model.predict_on_batch, X), "stored": stored}


class Counted:
    """A NumPy teacher that counts its rows, and can be changed."""

    def __init__(self):
        self.kernel, self.rows, self.error = normal(6, CLASSES, seed=1), 0, None

    def __call__(self, x):
        if self.error:
            raise self.error
        self.rows += len(x)
        return x @ self.kernel

    def as_keras(self):
        model = chain((6,), layers.Dense(CLASSES, use_bias=False))
        model.set_weights([self.kernel])
        return model


def run(teacher, x=X, losses=None, epochs=2, **options):
    distiller = compiled(teacher, mlp(2), losses, from_logits(), **options)
    return distiller, fit(distiller, x, Y, batch_size=10, epochs=epochs)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_the_keras_models_terms_and_student(kinds, kind):
    (found, history), (expected, expected_history) = run(*kinds[kind]), run(mlp(1))
    assert_close(history, expected_history)
    assert_close(found.predict(X, verbose=0), expected.predict(X, verbose=0))
    assert found.teacher_cache.hit_rate == (0 if kind == "stored" else 0.5)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_under_a_strategy(kinds, kind):
    with mirrored(2).scope():
        distiller = compiled(kinds[kind][0], mlp(2), None, from_logits())
    assert_close(fit(distiller, kinds[kind][1], Y, batch_size=10, epochs=2), run(mlp(1))[1])


def test_an_ensemble_of_all_kinds_trains_predicts_and_is_saved(kinds, tmp_path):
    x, plain = kinds["stored"][1], kd.Ensemble([mlp(3), mlp(1)], [1, len(KINDS)])
    ensemble = kd.Ensemble([mlp(3), *(kinds[kind][0] for kind in KINDS)])
    distiller, history = run(ensemble, x)
    assert_close(history, run(plain)[1])
    assert distiller.teacher_cache.hit_rate == 0.5
    assert_close(ensemble.predict(x, verbose=0), plain.predict(X, verbose=0))
    distiller.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    loaded.teacher.members[-2].function = kinds["function"][0]
    assert_close(logs_of(loaded, x, Y), logs_of(distiller, x, Y))


def test_compare_takes_all_kinds(kinds):
    models = {"original": mlp(1)} | {kind: kinds[kind][0] for kind in KINDS}
    models["ensemble"] = kd.Ensemble([mlp(1), kinds["onnx"][0]])
    comparison = kd.compare(models, kinds["stored"][1], Y, verbose=False)
    figures = comparison.to_dict()
    accuracy = np.mean(mlp(1)(X).numpy().argmax(1) == Y)
    for name, own in figures.items():
        assert (own["accuracy"], own["agreement"]) == pytest.approx((accuracy, 1))
        assert own["kl"] < 1e-9
        assert ("latency_ms" in own) == (name != "stored")
        assert ("parameters" in own) == (name in ("original", "keras"))
    for kind in "keras", "onnx", "tflite":
        assert figures[kind]["size_bytes"] == kinds[kind][0].stat().st_size
    assert all(name in str(comparison) for name in models) and comparison.plot().axes


def test_a_functions_keys_are_taps_in_either_layout():
    teacher, x = cnn(1), normal(24, 8, 8, 3)

    def answers(x):
        maps = np.moveaxis(feature(teacher, "second", x), -1, 1)
        return {"logits": teacher(x), "second": maps, "note": "not numbers"}

    def history(teacher):
        losses = [kd.losses.Blend(), kd.losses.MMD("second", "second")]
        return fit(compiled(teacher, cnn(2), losses), x, batch_size=10, epochs=2)

    assert_close(history(Function(answers, data_format="channels_first")), history(teacher))
    with pytest.raises(ValueError, match="data_format"):
        history(answers)


def test_a_function_gets_text_as_str():
    teacher = text_model(1, 9)

    def answers(sentences):
        assert {type(x) for x in sentences} == {str}
        return teacher(tf.constant(list(sentences)))

    found, expected = (fit(compiled(x, text_model(2, 9)), texts()) for x in (answers, teacher))
    assert_close(found, expected)


def test_boosted_trees_teach_by_their_probabilities():
    trees = HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=2).fit(X, Y)
    distiller = compiled(trees.predict_proba, mlp(2), kd.losses.SoftTarget(temperature=1))
    p, log_q = trees.predict_proba(X), log_softmax(mlp(2)(X), axis=1)
    assert_close(logs_of(distiller, X)["soft_target"], np.sum(p * (np.log(p) - log_q), 1).mean())


def test_a_function_is_spared_from_the_second_epoch_on():
    teacher = Counted()
    distiller, _ = run(teacher)
    teacher.rows = 0
    fit(distiller, X, Y, batch_size=10)
    assert 0 < teacher.rows <= 4


def test_a_function_that_changes_between_epochs_is_followed():
    teacher = Counted()
    model = teacher.as_keras()

    def change(*_):
        teacher.kernel = teacher.kernel * 1.001
        model.set_weights([teacher.kernel])

    histories = []
    for given in teacher, model:
        teacher.kernel = Counted().kernel
        model.set_weights([teacher.kernel])
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=change)]
        histories.append(fit(compiled(given, mlp(2)), X, epochs=3, callbacks=callbacks))
    assert_close(*histories)


@pytest.mark.parametrize("fault", ["random", "batch mean"])
def test_a_function_whose_rows_do_not_repeat_is_not_cached(fault):
    rng = np.random.default_rng(0)

    def answers(x):
        return x[:, :CLASSES] - (x.mean() if fault == "batch mean" else rng.normal(size=CLASSES))

    with pytest.warns(UserWarning, match="random, depends on the other rows"):
        distiller, _ = run(answers)
    assert distiller.teacher_cache.hits == 0


def test_a_folder_needs_a_version_and_goes_by_it(tmp_path):
    teacher = Counted()
    with pytest.raises(ValueError, match="version"):
        compiled(teacher, mlp(2), teacher_cache=tmp_path)

    def cached(version):
        return run(Function(teacher, version), epochs=1, teacher_cache=tmp_path)

    assert [cached(x)[0].teacher_cache.hit_rate for x in (1, 1, 2)] == [0, 1, 0]
    teacher.kernel = -teacher.kernel
    with pytest.warns(UserWarning, match="same `version`"):
        _, history = cached(1)
    assert_close(history, run(teacher.as_keras(), epochs=1)[1])


def test_a_file_is_fingerprinted_by_its_content(kinds, tmp_path):
    def hit_rate(content, name):
        (tmp_path / name).write_bytes(content)
        return run(tmp_path / name, epochs=1, teacher_cache=tmp_path / "c")[
            0
        ].teacher_cache.hit_rate

    first, other = (
        kinds["tflite"][0].read_bytes(),
        written(mlp(3), tmp_path / "o.tflite").read_bytes(),
    )
    runs = (first, "a.tflite"), (first, "b.tflite"), (other, "a.tflite")
    assert [hit_rate(*each) for each in runs] == [0, 1, 0]


@pytest.mark.parametrize("at_first", [True, False])
def test_an_exception_arrives_as_it_is_and_the_student_is_unharmed(at_first):
    teacher, error = Counted(), LookupError("the service is down")
    distiller = compiled(teacher, mlp(2))
    if not at_first:
        fit(distiller, X)
    before, teacher.error = distiller.student.get_weights(), error
    with pytest.raises(LookupError) as caught:
        fit(distiller, X + 1)
    assert caught.value is error and error.args == ("the service is down",)
    assert_close(distiller.student.get_weights(), before, 0)
    teacher.error = None
    assert np.isfinite(fit(distiller, X + 1)["loss"])


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_saved_and_resumes(kinds, kind, tmp_path):
    teacher, x = kinds[kind]
    first, _ = run(teacher, x, epochs=1)
    first.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    if kind == "function":
        with pytest.raises(ValueError, match=r"distiller\.teacher\.function = "):
            fit(loaded, x, Y)
        loaded.teacher.function = teacher
    assert_close(fit(loaded, x, Y), fit(first, x, Y))


def test_a_saved_distiller_holds_a_files_hash_and_notices_another(kinds, tmp_path):
    path, content = tmp_path / "t.onnx", kinds["onnx"][0].read_bytes()
    path.write_bytes(content)
    run(path, epochs=1)[0].save(tmp_path / "run.keras")
    config = zipfile.ZipFile(tmp_path / "run.keras").read("config.json").decode()
    assert hashlib.sha256(content).hexdigest() in config
    path.unlink()
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    assert loaded.predict(X, verbose=0).shape == (24, CLASSES)
    with pytest.raises(FileNotFoundError, match="has moved"):
        fit(loaded, X, Y)
    path.write_bytes(content + b"\x12\x01a")
    with pytest.raises(ValueError, match="not the teacher"):
        fit(loaded, X, Y)
    loaded.teacher.path = kinds["onnx"][0]
    assert np.isfinite(fit(loaded, X, Y)["loss"])


def test_a_backup_restores_adapters_on_a_functions_taps(tmp_path):
    def trained(*stops):
        for epochs in stops:
            keras.utils.set_random_seed(0)
            distiller = compiled(
                lambda x: {"logits": x[:, :CLASSES], "wide": np.tile(x, 2)},
                mlp(2),
                kd.losses.Hint("wide", "hidden"),
                optimizer=keras.optimizers.Adam(0.01),
            )
            backup = keras.callbacks.BackupAndRestore(
                tmp_path / str(stops), delete_checkpoint=False
            )
            fit(distiller, X, epochs=epochs, callbacks=[backup])
        return distiller.get_weights()

    assert_close(trained(1, 3), trained(3))


@pytest.mark.parametrize("form", [np.exp, np.positive])
def test_a_stored_top_k_gives_the_loss_with_a_class_for_the_rest(form):
    log_p = log_softmax(mlp(1)(X), axis=1)
    top = np.argsort(-log_p)[:, :2]
    x = {"rows": X, "p": form(np.take_along_axis(log_p, top, 1)), "top": top}
    teacher = Stored("p", indices="top", num_classes=CLASSES)

    def term(teacher, x, student, **options):
        return logs_of(compiled(teacher, student, kd.losses.SoftTarget(**options)), x)[
            "soft_target"
        ]

    expected = term(mlp(1), X, mlp(2), temperature=1.0, top_k=2)
    assert_close(term(teacher, x, mlp(2), temperature=1.0), expected)
    assert term(teacher, x, mlp(1), temperature=1.0) < 1e-6
    with pytest.raises(ValueError, match="log_softmax"):
        term(teacher, x | {"p": 5 + x["p"]}, mlp(2))


def test_the_export_of_a_stored_teachers_student_needs_no_answers(kinds, tmp_path):
    teacher, x = kinds["stored"]
    distiller, _ = run(teacher, x, student_preprocessing=layers.Rescaling(2.0))
    distiller.export(tmp_path, data=x, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(loaded.serve(X), distiller.student(2 * X))


@pytest.mark.parametrize("kind", FILES)
def test_a_missing_damaged_or_mismatched_file_is_refused(kinds, kind, tmp_path):
    path, good = tmp_path / f"t.{kind}", kinds[kind][0]
    with pytest.raises(FileNotFoundError, match=f"t.{kind}"):
        compiled(path, mlp(2))
    inner = "saved_model.pb" if good.is_dir() else ""
    (path / inner).parent.mkdir(exist_ok=True)
    (path / inner).write_bytes((good / inner).read_bytes()[:300])
    with pytest.raises(ValueError, match="cannot be loaded"):
        compiled(path, mlp(2))
    with pytest.raises(ValueError, match="shape"):
        fit(compiled(good, mlp(2, shape=(4,))), X[:, :4])


@pytest.mark.parametrize(
    ("kind", "module"), [("onnx", "onnxruntime"), ("tflite", "ai_edge_litert.interpreter")]
)
def test_a_missing_runtime_is_named_in_one_line(kinds, kind, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"^This needs `(onnxruntime|ai-edge-litert)`: pip .*$"):
        compiled(File(kinds[kind][0]), mlp(2))


@pytest.mark.parametrize(
    ("teacher", "options", "message"),
    [
        (lambda x: x[:1], {}, "a row for each"),
        (lambda x: "text", {}, "array of numbers"),
        (lambda x: x[:, :CLASSES], {"teacher_dtype": "int8"}, "is for Keras models"),
        (Stored("answers"), {}, "must be a dict"),
    ],
)
def test_what_cannot_work_is_refused(teacher, options, message):
    with pytest.raises(ValueError, match=message):
        run(teacher, **options)


def test_a_subclasses_step_runs_a_function_eagerly_only():
    class Own(kd.Distiller):
        def train_step(self, data):
            return super().train_step(data)

    distiller = Own(Counted(), mlp(2), kd.losses.SoftTarget())
    distiller.compile("sgd")
    with pytest.raises(ValueError, match="run_eagerly=True"):
        fit(distiller, X)
    distiller.compile(keras.optimizers.SGD(0.1), run_eagerly=True)
    assert_close(fit(distiller, X), fit(compiled(Counted().as_keras(), mlp(2)), X))
